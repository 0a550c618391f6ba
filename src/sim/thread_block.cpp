#include "thread_block.hpp"

#include <algorithm>

#include "world.hpp"

namespace dp::detail::simulation {
namespace {

constexpr int misaligned_address = 716;
constexpr int launch_failure = 719;

std::size_t thread_count(Random& random, const protocol::Arguments& call) {
  // As on a GPU, a sum of squares must be rounded the same way each time.
  if (call.kernel == protocol::Kernel::local) return 4;
  // A lone thread is several times as quick to simulate.
  return random.one_in(2) ? 1 : 2 + random.below(3);
}

}  // namespace

ThreadBlock::ThreadBlock(World& world, int gpu, unsigned index,
                         std::shared_ptr<const protocol::Launch> launch)
    : world_(world),
      gpu_(gpu),
      index_(index),
      timed_(world.description.schedule == sim::Schedule::timed),
      loads_early_(!timed_ && world.random.one_in(4)),
      launch_(std::move(launch)),
      shared_(make_shared_memory(world.random)),
      threads_(timed_ ? 1 : thread_count(world.random, launch_->arguments)),
      warp_threads_(threads_.size() == 4 ? 2 : 1),
      stores_(world, gpu, world.kernels.spare_stores()),
      from_host_bytes_(world.model.sockets()),
      to_host_bytes_(world.model.sockets()) {
  for (Thread& each : threads_) {
    each.sees = world.kernels.old_values().landed();
    each.fiber = world.kernels.take_fiber();
    each.fiber->assign([this, &each] {
      run_protocol(*this, *shared_, *launch_);
      each.state = State::finished;
    });
  }
}

ThreadBlock::~ThreadBlock() {
  for (Thread& each : threads_) {
    if (each.state == State::finished) world_.kernels.give_back(std::move(each.fiber));
  }
}

void ThreadBlock::advance(Job& job) {
  // On the clock, the job before this one has paid for these stores.
  if (timed_) stores_.land_all();
  for (std::uint64_t turns = 1 + world_.random.below(32); turns > 0 && !crashed_; --turns) {
    const auto first = static_cast<unsigned>(threads() > 1 ? world_.random.below(threads()) : 0);
    unsigned offset = 0;
    while (offset < threads() && threads_[(first + offset) % threads()].state != State::ready)
      ++offset;
    if (offset == threads()) break;
    running_ = (first + offset) % threads();
    threads_[running_].fiber->resume();
    if (threads() == 1) break;
  }
  if (!timed_) world_.random.one_in(2) ? stores_.land_all() : stores_.land_some();

  const auto can_go_on = [](const Thread& each) {
    return each.state == State::ready || each.state == State::paused;
  };
  const auto is_done = [](const Thread& each) { return each.state == State::finished; };
  if (!crashed_ && std::none_of(threads_.begin(), threads_.end(), can_go_on) &&
      !std::all_of(threads_.begin(), threads_.end(), is_done)) {
    world_.violate(KernelRunner::call, "some threads of a block miss a barrier");
    world_.poison(only(gpu_), launch_failure);
    crashed_ = true;
  }

  // The model's rate is that of a copy, which both reads and writes.
  if (const std::uint64_t copied = std::exchange(local_bytes_, 0) / 2; copied != 0)
    job.add_flow(world_.path({gpu_, gpu_}), copied);
  const auto add = [&](const sim::Hop& hop, std::uint64_t& bytes, std::uint64_t& total) {
    if (bytes == 0) return;
    job.add_flow(world_.kernel_path(hop, bytes), bytes);
    total += std::exchange(bytes, 0);
  };
  sim::Statistics& totals = world_.statistics;
  for (int socket = 0; socket < world_.model.sockets(); ++socket) {
    add({gpu_, Device::host(), false, socket}, to_host_bytes_[socket], totals.to_host_bytes);
    add({Device::host(), gpu_, false, socket}, from_host_bytes_[socket], totals.from_host_bytes);
  }
  for (const auto& [peer, bytes] : peer_bytes_)
    job.add_flow(world_.peer_path(gpu_, peer, bytes), bytes);
  peer_bytes_.clear();
  // A path's latency is that of a copy engine's start, which a kernel's own accesses do not pay.
  job.latency = kernel_step;
}

bool ThreadBlock::can_advance() {
  bool ready = !stores_.empty();
  for (Thread& each : threads_) {
    if (each.state == State::paused) {
      const auto changed = [](const auto& load) {
        return __atomic_load_n(load.first, __ATOMIC_ACQUIRE) != load.second;
      };
      const auto* const end = each.loaded.cbegin() + std::min(each.loads, each.loaded.size());
      if (world_.scheduler.now() >= each.until || std::any_of(each.loaded.cbegin(), end, changed)) {
        each.state = State::ready;
      }
    }
    ready = ready || each.state == State::ready;
  }
  return ready && !crashed_;
}

bool ThreadBlock::finished() const {
  return !crashed_ && stores_.empty() &&
         std::all_of(threads_.begin(), threads_.end(),
                     [](const Thread& each) { return each.state == State::finished; });
}

Duration ThreadBlock::next_deadline(bool with_host) const {
  Duration first = never;
  for (const Thread& each : threads_) {
    if (each.state == State::paused && (with_host || !each.on_host))
      first = std::min(first, each.until);
  }
  return first;
}

void ThreadBlock::suspend(State state) {
  Thread& self = threads_[running_];
  self.state = state;
  self.fiber->yield();
}

void ThreadBlock::maybe_switch() {
  if (!timed_ && world_.random.one_in(48)) suspend(State::ready);
}

void ThreadBlock::crash(int code, const char* problem) {
  if (problem != nullptr) world_.violate(KernelRunner::call, problem);
  world_.poison(only(gpu_), code);
  crashed_ = true;
  suspend(State::at_barrier);
}

bool ThreadBlock::any(bool condition, int line) {
  const std::size_t parity = barriers_ % 2;
  if (at_barrier_++ == 0) {
    barrier_line_ = line;
    conditions_[parity] = false;
  }
  if (line != barrier_line_)
    crash(launch_failure, "the threads of a block are at different barriers");
  conditions_[parity] = conditions_[parity] || condition;
  if (at_barrier_ < threads()) {
    suspend(State::at_barrier);
  } else {
    at_barrier_ = 0;
    ++barriers_;
    std::uint64_t seen = 0;
    for (const Thread& each : threads_) seen = std::max(seen, each.sees);
    for (Thread& each : threads_) {
      each.state = State::ready;
      each.sees = seen;
    }
  }
  return conditions_[parity];
}

double ThreadBlock::warp_sum(double value) {
  if (warp_threads_ == 1) return value;
  Thread& self = threads_[running_];
  Thread& other = threads_[running_ ^ 1];
  if (other.state == State::at_warp_sum) {
    other.state = State::ready;
    return other.summand += value;
  }
  self.summand = value;
  suspend(State::at_warp_sum);
  return self.summand;
}

const Block& ThreadBlock::touch(const void* address, std::size_t bytes, std::size_t alignment,
                                bool stores) {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  if (number % alignment != 0) crash(misaligned_address, "an access is not aligned");
  const auto holds = [&](const Block* each) {
    return each != nullptr && number - reinterpret_cast<std::uintptr_t>(each->data) < each->bytes;
  };
  const auto* const known = std::find_if(recent_.begin(), recent_.end(), holds);
  const Block* memory = known != recent_.end()
                            ? *known
                            : recent_[next_recent_++ % recent_.size()] = world_.heap.find(address);
  const bool allocated = memory != nullptr && memory->live && memory->kind != Memory::pageable &&
                         memory->holds(address, bytes);
  if (allocated && (memory->device == gpu_ || memory->kind == Memory::managed)) {
    local_bytes_ += bytes;
  } else if (allocated && memory->device.is_host()) {
    (stores ? to_host_bytes_ : from_host_bytes_)[memory->socket] += bytes;
  } else if (allocated && stores && memory->kind == Memory::device &&
             world_.peers.enabled(gpu_, memory->device.ordinal())) {
    peer_bytes_[memory->device.ordinal()] += bytes;
  } else {
    world_.kernel_may_touch(KernelRunner::call, gpu_, address, bytes);
    crash(cuda_code::illegal_address, nullptr);
  }
  return *memory;
}

bool ThreadBlock::try_lock(std::uint32_t* word) {
  const bool was_clear = read(word) == 0;
  write(word, std::uint32_t{1});
  return was_clear;
}

std::uint64_t ThreadBlock::load_word(const std::uint64_t* from, const Block& memory) {
  Thread& self = threads_[running_];
  // Host threads write some of these words without the machine's lock.
  std::uint64_t value = __atomic_load_n(from, __ATOMIC_ACQUIRE);
  OldValues& old = world_.kernels.old_values();
  old.take(from, memory, loads_early_ ? self.sees : old.landed(), world_.scheduler.now(), value);
  self.loaded[self.loads++ % self.loaded.size()] = {from, value};
  return value;
}

std::uint64_t ThreadBlock::load(const std::uint64_t* from) {
  maybe_switch();
  return load_word(from, touch(from, sizeof *from, sizeof *from, false));
}

protocol::Vector ThreadBlock::load(const protocol::Vector* from) {
  maybe_switch();
  const Block& memory = touch(from, sizeof *from, sizeof *from, false);
  return {load_word(&from->low, memory), load_word(&from->high, memory)};
}

void ThreadBlock::store(std::uint64_t* to, std::uint64_t value) {
  maybe_switch();
  const Block& memory = touch(to, sizeof *to, sizeof *to, true);
  stores_.add({to, value, &memory, memory.serial, running_, barriers_, false});
}

void ThreadBlock::store(protocol::Vector* to, protocol::Vector vector) {
  maybe_switch();
  const Block& memory = touch(to, sizeof *to, sizeof *to, true);
  stores_.add({&to->low, vector.low, &memory, memory.serial, running_, barriers_, true});
  stores_.add({&to->high, vector.high, &memory, memory.serial, running_, barriers_, true});
}

void ThreadBlock::release() {
  // On the clock it takes as long as the stores do.
  if (timed_ && !stores_.empty()) suspend(State::ready);
  stores_.fence(running_, barriers_);
}

void ThreadBlock::acquire() { threads_[running_].sees = world_.kernels.old_values().landed(); }

std::uint64_t ThreadBlock::now() const { return world_.scheduler.now().count(); }

void ThreadBlock::pause(std::uint64_t until, bool on_host) {
  Thread& self = threads_[running_];
  self.until = Duration(until);
  self.on_host = on_host;
  suspend(State::paused);
  self.loads = 0;
}

void ThreadBlock::trap() { crash(launch_failure, nullptr); }

}  // namespace dp::detail::simulation
