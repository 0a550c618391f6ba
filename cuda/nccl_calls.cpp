#include "nccl_calls.hpp"

#include "cuda_driver.hpp"

namespace dp::detail::gpu {
namespace {

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::int8:
      return ncclInt8;
    case DType::uint8:
      return ncclUint8;
    case DType::int32:
      return ncclInt32;
    case DType::uint32:
      return ncclUint32;
    case DType::int64:
      return ncclInt64;
    case DType::uint64:
      return ncclUint64;
    case DType::float16:
      return ncclFloat16;
    case DType::bfloat16:
      return ncclBfloat16;
    case DType::float32:
      return ncclFloat32;
    case DType::float64:
      return ncclFloat64;
    default:
      return ncclNumTypes;
  }
}

ncclRedOp_t nccl_reduction(Reduction reduction) {
  switch (reduction) {
    case Reduction::mean:
      return ncclAvg;
    case Reduction::product:
      return ncclProd;
    case Reduction::min:
      return ncclMin;
    case Reduction::max:
      return ncclMax;
    case Reduction::sum:
      break;
  }
  return ncclSum;
}

}  // namespace

Status issue(const Nccl& api, const NcclOperation& op, ncclComm_t handle) {
  const std::size_t count = op.call.elements;
  const ncclDataType_t type = nccl_type(op.call.dtype);
  const ncclRedOp_t reduction = nccl_reduction(op.call.reduction);
  const int peer = op.call.peer;
  cudaStream_t stream = native(op.stream);
  switch (op.call.kind) {
    case NcclCall::Kind::broadcast:
      return Status::nccl(api.broadcast(op.from, op.to, count, type, peer, handle, stream),
                          "ncclBroadcast");
    case NcclCall::Kind::reduce:
      return Status::nccl(api.reduce(op.from, op.to, count, type, reduction, peer, handle, stream),
                          "ncclReduce");
    case NcclCall::Kind::all_reduce:
      return Status::nccl(api.all_reduce(op.from, op.to, count, type, reduction, handle, stream),
                          "ncclAllReduce");
    case NcclCall::Kind::send:
      return Status::nccl(api.send(op.from, count, type, peer, handle, stream), "ncclSend");
    case NcclCall::Kind::receive:
      break;
  }
  return Status::nccl(api.receive(op.to, count, type, peer, handle, stream), "ncclRecv");
}

}  // namespace dp::detail::gpu
