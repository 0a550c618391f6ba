// Faults in what a Communicator's kernels store to their peers. They change memory, and not
// launches, so they also reach kernels that are queued and graphs that were captured earlier.

#include "peer_stores.hpp"

#include <chrono>
#include <cstring>
#include <map>
#include <thread>
#include <vector>

#include "dp/detail/protocol/launch.hpp"
#include "errors.hpp"
#include "faults.hpp"
#include "locked.hpp"

namespace dp::emulator {
namespace {

namespace protocol = detail::protocol;
using Table = std::vector<protocol::Boxes>;

/// These two go by the address of a rank's table, which starts an allocation. A copy may have to
/// wait for a kernel that waits for a launch, so a rank's later launches take only the first lock.
struct LaunchedRanks {
  std::map<const void*, protocol::Context> contexts;
};
struct SideStream {
  cudaStream_t stream = nullptr;
  std::map<const void*, Table> true_tables;
};

struct Corrupter {
  std::thread thread;
};

void require(cudaError_t status) {
  if (status == cudaSuccess || status == cudaErrorCudartUnloading) return;
  fatal("a fault in peer stores met CUDA error " + std::to_string(status));
}

/// Calls `queue(context, its true table, stream)` for each rank, and waits for the stream.
template <class Queue>
void write_on_each_rank(Queue queue) {
  const Locked<SideStream> side;
  const auto contexts = Locked<LaunchedRanks>()->contexts;
  if (contexts.empty()) return;
  // Otherwise a wait here would invalidate any capture in global mode.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  require(DP_RUNTIME(cudaThreadExchangeStreamCaptureMode)(&mode));
  if (side->stream == nullptr) {
    require(DP_RUNTIME(cudaStreamCreateWithFlags)(&side->stream, cudaStreamNonBlocking));
  }
  for (const auto& [address, context] : contexts) {
    Table& table = side->true_tables[address];
    if (table.empty()) {
      table.resize(context.layout.ranks);
      require(DP_RUNTIME(cudaMemcpyAsync)(table.data(), address, table.size() * sizeof table[0],
                                          cudaMemcpyDeviceToHost, side->stream));
      require(DP_RUNTIME(cudaStreamSynchronize)(side->stream));
    }
    // CUDA has read pageable memory by the time that a copy from it is queued.
    require(queue(context, table, side->stream));
  }
  require(DP_RUNTIME(cudaStreamSynchronize)(side->stream));
  require(DP_RUNTIME(cudaThreadExchangeStreamCaptureMode)(&mode));
}

/// Under stores-lost, a rank takes its own inbox for every peer's. Its stores then land in the
/// area that is kept there for itself as a sender, which nothing reads.
cudaError_t upload_table(const protocol::Context& context, Table table, cudaStream_t stream) {
  if (is_active(Fault::stores_lost)) {
    for (protocol::Boxes& peer : table) peer.inbox = table[context.rank].inbox;
  }
  return DP_RUNTIME(cudaMemcpyAsync)(const_cast<protocol::Boxes*>(context.boxes), table.data(),
                                     table.size() * sizeof table[0], cudaMemcpyHostToDevice,
                                     stream);
}

/// Overwrites the first word of one slot in each area. The signals stay intact, so only a piece's
/// checksum or a packet's tag can show it.
cudaError_t corrupt_inbox(const protocol::Context& context, const Table& table,
                          cudaStream_t stream) {
  const protocol::Layout& layout = context.layout;
  const std::uint64_t area = layout.area(0, 1);
  const std::vector<std::uint64_t> junk(layout.box_vectors() / area, 0xa5a5a5a5a5a5a5a5U);
  return DP_RUNTIME(cudaMemcpy2DAsync)(table[context.rank].inbox + layout.piece_at(0),
                                       area * sizeof(protocol::Vector), junk.data(), sizeof junk[0],
                                       sizeof junk[0], junk.size(), cudaMemcpyHostToDevice, stream);
}

void corrupt_while_active() {
  while (is_active(Fault::stores_corrupt)) {
    write_on_each_rank(corrupt_inbox);
    std::this_thread::sleep_for(std::chrono::microseconds(20));  // Lets others take the lock.
  }
}

}  // namespace

void note_protocol_launch(cudaKernel_t kernel, void* const* arguments) {
  const char* name = nullptr;
  if (DP_DRIVER(cuKernelGetName)(&name, kernel) != CUDA_SUCCESS ||
      std::strstr(name, "run_protocol") == nullptr) {
    return;
  }
  const protocol::Context& context = static_cast<const protocol::Arguments*>(arguments[0])->context;
  if (context.boxes == nullptr) return;  // A local step has no peers.
  const bool is_new = Locked<LaunchedRanks>()->contexts.emplace(context.boxes, context).second;
  if (is_new && (is_active(Fault::stores_lost) || is_active(Fault::stores_corrupt))) {
    follow_store_faults();
  }
}

void forget_protocol_memory(const void* address) {
  // A rank frees its table before its inbox. The lock waits for writes that are under way.
  if (Locked<LaunchedRanks>()->contexts.erase(address) != 0) {
    Locked<SideStream>()->true_tables.erase(address);
  }
}

void follow_store_faults() {
  write_on_each_rank(upload_table);
  const Locked<Corrupter> corrupter;
  if (is_active(Fault::stores_corrupt) == corrupter->thread.joinable()) return;
  if (corrupter->thread.joinable()) {
    corrupter->thread.join();
  } else {
    corrupter->thread = std::thread(corrupt_while_active);
  }
}

}  // namespace dp::emulator
