#pragma once

#include <list>
#include <memory>
#include <vector>

#include "old_values.hpp"
#include "thread_block.hpp"

namespace dp::detail::simulation {

/// Runs the protocol's kernels, which wait for each other and so cannot be one job each. A block
/// advances in short jobs on a helper stream of its own, and sleeps while its threads only poll.
/// Every block that is launched is resident at once.
class KernelRunner final : public Sleepers {
 public:
  static constexpr const char* call = "protocol kernel";

  explicit KernelRunner(World& world);

  void launch(SimStream& stream, const std::shared_ptr<const protocol::Launch>& launch);

  void wake(bool thoroughly) override;
  Duration next_deadline(bool with_host) const override;

  OldValues& old_values() { return old_values_; }
  StoreBuffer::Spares& spare_stores() { return spare_stores_; }
  void note_stores() { stored_ = true; }
  /// Takes stores that a link holds back, in spite of any fence. They land much later, or never.
  void stall(std::vector<PendingStore> batch);

  std::unique_ptr<Fiber> take_fiber();
  void give_back(std::unique_ptr<Fiber> fiber) { spare_fibers_.push_back(std::move(fiber)); }

 private:
  struct Resident {
    std::unique_ptr<ThreadBlock> block;
    SimStream* stream;
    JobPtr end;  ///< Of its kernel.
    bool asleep = false;
  };
  struct Stalled {
    std::vector<PendingStore> batch;
    std::uint64_t missed;  ///< The stores that would change a word.
  };
  using Place = std::list<Resident>::iterator;

  void queue(Place place, JobPtr job);
  void advance(Place place);

  World& world_;
  std::vector<std::unique_ptr<Fiber>> spare_fibers_;
  StoreBuffer::Spares spare_stores_;
  std::list<Resident> residents_;
  std::vector<Stalled> stalled_;
  OldValues old_values_;
  bool stored_ = false;  // Since the latest wake().
};

}  // namespace dp::detail::simulation
