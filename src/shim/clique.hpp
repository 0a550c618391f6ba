#pragma once

#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "dp/detail/driver/driver.hpp"
#include "dp/detail/group/rank_call.hpp"
#include "shim/job_record.hpp"

namespace dp::detail::shim {

/// What the communicators of one init share within a process. Any thread may call it.
class Clique {
 public:
  Clique(Host& host, std::string id) : host_(host), id_(std::move(id)), record_(host) {}
  Clique(const Clique&) = delete;
  Clique& operator=(const Clique&) = delete;
  virtual ~Clique() = default;

  const std::string& id() const { return id_; }
  int size() const { return static_cast<int>(devices().size()); }

  virtual Driver& driver() const = 0;
  /// By rank. Only those of this process's ranks mean anything.
  virtual const DeviceList& devices() const = 0;
  virtual Report report() = 0;
  /// Why the rank's calls fail, or null.
  virtual std::exception_ptr error(int rank) = 0;
  /// Waits for the rank's calls, and throws if one of them has failed.
  virtual void finish(int rank) = 0;
  /// Ends the rank's calls and refuses later ones. Afterwards its buffers may be freed.
  virtual void abort(int rank) = 0;

  /// The real NCCL's communicator for that rank, which serves what dp cannot. The first call makes
  /// it, and waits for the first call in every other process.
  Comm real_comm(int rank);
  /// The same if it has been made, and otherwise null. With `take`, the caller must free it.
  Comm existing_real_comm(int rank, bool take = false);

  /// What ncclCommGetAsyncError says of it, or 0. It cannot be taken meanwhile.
  Result real_state(int rank);

  /// Throws unless that GPU's kernels can use all of the buffer.
  Location check_reachable(Device gpu, const RankCall::Buffer& buffer) const;

  /// Brings its JobRecord up to date. With `if_due`, only now and then.
  void write_record(bool if_due = false) noexcept;

 protected:
  Host& host() const { return host_; }
  /// By rank, those of this process. It runs on a thread of its own.
  virtual std::map<int, Comm> make_real_comms();
  /// Null if all ranks are in this process, and otherwise whether this is its machine's first.
  virtual std::optional<bool> leads_processes() const { return std::nullopt; }

 private:
  Host& host_;
  const std::string id_;
  std::once_flag made_real_;
  std::mutex mutex_;  // For the next two.
  std::map<int, Comm> real_comms_;
  JobRecord record_;
};

/// One rank of a clique.
struct Member {
  std::shared_ptr<Clique> clique;
  int rank = 0;

  Device device() const { return clique->devices()[rank]; }
};

}  // namespace dp::detail::shim
