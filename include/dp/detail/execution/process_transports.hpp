#pragma once

#include <map>
#include <string>
#include <vector>

#include "dp/detail/driver/sharing.hpp"
#include "dp/detail/execution/executor.hpp"
#include "dp/detail/execution/protocol_memory.hpp"
#include "dp/detail/execution/stream_transports.hpp"
#include "dp/detail/links/link_table.hpp"

namespace dp::detail {

/// The transports among ranks that each have a process. Every process has a copy of the links'
/// states, which changes only by the group's notices, so the copies agree.
class ProcessTransports final : public StreamTransports {
 public:
  /// Learns every rank's GPU. Throws Mismatch on all ranks if their options conflict. The executor
  /// has this process's GPU alone.
  ProcessTransports(Executor& executor, ProcessGroup& processes);

  /// Chooses links within the peer cap, maps the inboxes behind them, and loads NCCL.
  void open(ProtocolMemory& memory);

  const DeviceList& devices() const override { return devices_; }
  const Router& router() const override { return router_; }
  std::uint64_t generation() const override { return generation_; }
  bool has_nccl() const override { return why_no_nccl_.empty(); }
  const NcclLibrary& nccl_library() const override { return library_; }

  void follow_verdicts(const char* operation) override;
  void decline_nccl(const std::string& reason, const char* operation) override;
  void take_out(const Failure& failure, const char* operation) override;
  bool agree_on_nccl() override;
  void start_nccl() override;
  bool is_nccl_due() const override;
  void restart_nccl(const char* operation) override;

 private:
  /// Positions in the topology, lower first. Ranks that share a GPU have a link too.
  using Pair = LinkTable::Pair;

  Pair pair_of(int a, int b) const { return std::minmax(gpu_of_[a], gpu_of_[b]); }
  GpuPair in_table(const Pair& pair) const {
    return std::minmax(in_table_[pair.first], in_table_[pair.second]);
  }

  void identify_gpus();
  void load_nccl();
  /// Returns the links to open.
  std::vector<Pair> choose_links();
  void import_inboxes(ProtocolMemory& memory, const std::vector<Pair>& chosen);

  /// These tell all processes, this one included, unless the transport is out of use already.
  void post_link(int peer, LinkState state, int code, const std::string& reason);
  void post_nccl(std::optional<Fallback::Cause> cause, int code, const std::string& reason);
  void post_verdicts();
  void follow_notices(const char* operation);
  void apply_to_link(const Notice& notice, const char* operation);
  void apply_to_nccl(const Notice& notice, const char* operation);
  void refresh();

  Executor& executor_;
  Driver& driver_;
  Sharing& sharing_;
  const Options& options_;
  Monitor& monitor_;
  LinkTable& table_;
  ProcessGroup& processes_;
  const Device own_device_;

  DeviceList devices_;
  std::vector<int> gpu_of_;  // By rank, a position in the topology.
  Topology topology_;
  DeviceList in_table_;  // By position, what the process's LinkTable calls the GPU.
  std::map<Pair, LinkReport> links_;

  NcclLibrary library_;
  std::string why_no_nccl_;
  bool nccl_gave_error_ = false;  // That is why it is out of use.
  const char* starting_;          // The operation in which NCCL starts.
  protocol::RankSet posted_links_ = 0;
  bool posted_nccl_ = false;
  std::uint64_t followed_ = 0;  // The version of the LinkTable's verdicts.
  Router router_;
  std::uint64_t generation_ = 0;
};

}  // namespace dp::detail
