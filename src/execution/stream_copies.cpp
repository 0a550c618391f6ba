// The host's part of the route on which copy engines move the data: see protocol/copy_steps.hpp.

#include <exception>

#include "dp/detail/execution/stream_engine.hpp"
#include "dp/detail/protocol/copy_steps.hpp"

namespace dp::detail {

void StreamEngine::start_copies() {
  const protocol::Layout& layout = limits_.layout;
  const std::vector<int>& ranks = memory_->own_ranks();
  const std::uint64_t bucket = LaunchLimits::bucket_of(engine_->options());
  const unsigned piece = protocol::CopySteps::longest_piece(layout, bucket);
  // With shorter pieces a step would be mostly the cost of its calls.
  if (layout.ranks < 2 || std::uint64_t{16} * layout.ranks * piece < bucket) return;
  const auto is_linked = [this](int rank) { return memory_->links(rank) != 0; };
  const bool only_host = everywhere(!nccl_ && std::none_of(ranks.begin(), ranks.end(), is_linked));
  if (!only_host && !measures_) return;
  const std::uint64_t areas = std::uint64_t{protocol::CopySteps::areas_per_rank} * layout.ranks;
  if (!everywhere(
          memory_->context(ranks[0]).bucket != nullptr ||
          memory_->add_buckets(areas * (protocol::CopySteps::header_vectors(layout) + piece))))
    return;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    orders_[ranks[i]].to_host = &engine_->executor().workspace().stream(
        {PlanStream::Kind::down, static_cast<int>(i)}, 2, communicator_call);
  }
  limits_.copy_piece = piece;
  // CUDA queues about 1,000 copies on a stream, and a thread that waits for room there cannot make
  // the other ranks' calls.
  if (ranks.size() > 1) limits_.most_copy_steps = 400 / (layout.ranks - 1);
  if (only_host)
    limits_.overlapped_copied_above = LaunchLimits::overlap_threshold(engine_->options());
}

void StreamEngine::launch_copies(int rank, protocol::Launch launch, Queue queue, const char* call) {
  const auto require = [&](Status status) { launched(status, queue, call); };
  const protocol::Context& context = launch.arguments.context;
  const protocol::CopySteps steps(context.layout, launch.arguments);
  const auto me = static_cast<unsigned>(rank);
  const WorkStream& to_host = *orders_[rank].to_host;
  const std::uint64_t area_bytes = steps.area_vectors() * sizeof(protocol::Vector);
  launch.arguments.kernel = protocol::Kernel::copies;
  launch.arguments.ends_call = 0;
  // Only the kernel behind the steps holds the stream after a failure. Otherwise the caller could
  // be left waiting here for room in the queue, and never learn of the error.
  launch.arguments.context.deadlines.grace = protocol::Deadlines::no_hold;
  // After an error too, waiting for the caller's stream must cover the copies to the host.
  const auto join = gsl::finally([&, errors = std::uncaught_exceptions()] {
    if (std::uncaught_exceptions() > errors &&
        driver().record(to_host.queue(), to_host.event(1)).ok())
      static_cast<void>(driver().wait(queue, to_host.event(1)));
  });
  for (unsigned step = 0; step < steps.count(); ++step) {
    launch.arguments.copy_step = step;
    require(driver().launch(queue, launch));

    const bool contributes = steps.contributes(me, step);
    const unsigned areas =
        (contributes ? context.layout.ranks - 1 : 0) + (steps.publishes(me, step) ? 1 : 0);
    if (areas != 0) {
      const unsigned first = contributes ? 0 : steps.outgoing(me, me);
      require(driver().record(queue, to_host.event(0)));
      require(driver().wait(to_host.queue(), to_host.event(0)));
      require(driver().copy(to_host.queue(), Device::host(),
                            memory_->outbox(rank) + steps.slot(step) + first, queue.device,
                            context.bucket + first, areas * area_bytes));
      require(driver().record(to_host.queue(), to_host.event(1)));
    }
    for (unsigned k = 1; k < context.layout.ranks && step != 0; ++k) {
      const unsigned from = (me + k) % context.layout.ranks;
      const protocol::Vector* slot = memory_->outbox(static_cast<int>(from)) + steps.slot(step - 1);
      const auto fetch = [&](unsigned area, unsigned addressee) {
        require(driver().copy(queue, queue.device, context.bucket + area, Device::host(),
                              slot + steps.outgoing(from, addressee), area_bytes));
      };
      if (steps.contributes(from, step - 1)) fetch(steps.contribution(from), me);
      if (steps.publishes(from, step - 1) && protocol::has(steps.receivers(), me))
        fetch(steps.result(from), from);
    }
    if (areas != 0) require(driver().wait(queue, to_host.event(1)));
  }
}

}  // namespace dp::detail
