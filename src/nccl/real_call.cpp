#include "nccl/real_call.hpp"

#include "nccl/transfers.hpp"

namespace dp::detail::nccl {

RealCall describe_real(Host& host, Comm comm, Stream stream, const Transfer* transfer) {
  RealCall call{comm, nullptr};
  int device = 0;
  if (host.call_real("ncclCommCuDevice", comm, &device) == 0) call.queue = Queue{device, stream};
  if (transfer == nullptr) return call;
  call.transfer = *transfer;
  call.transfer->reduction = 0;  // It may be one of the program's own.
  int rank = 0;
  int ranks = 0;
  if (host.call_real("ncclCommUserRank", comm, &rank) != 0 ||
      host.call_real("ncclCommCount", comm, &ranks) != 0) {
    return call;
  }
  try {
    append_calls(*call.transfer, rank, ranks, call.buffers);
  } catch (const Refusal&) {
    call.buffers.clear();
  }
  return call;
}

}  // namespace dp::detail::nccl
