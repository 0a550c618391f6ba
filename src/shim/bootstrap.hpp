#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "dp/detail/group/stream_group.hpp"
#include "shim/clique.hpp"

namespace dp::detail::shim {

/// One rank that is to join the others with its id.
struct Applicant {
  std::string id;
  int rank = 0;
  int ranks = 0;
  Device device = 0;
  /// In a split, which clique it wants, and where in that.
  StreamGroup::Choice choice = {0, 0};
  /// Called while it waits. It throws once the program has given up.
  std::function<void()> check = nullptr;
};

/// Where the ranks of one process wait for each other. The last to come makes the cliques.
class Bootstrap {
 public:
  explicit Bootstrap(Host& host) : host_(host) {}

  /// Waits for up to Options::caller_timeout. With a negative color the clique is null.
  Member join(const Applicant& applicant);

 private:
  struct Meeting {
    std::vector<std::optional<Applicant>> applicants;  // By rank, once that has come.
    bool full = false;
    std::vector<Member> members = {};
    std::exception_ptr error = nullptr;
  };

  std::vector<Member> make_cliques(const Meeting& meeting);
  std::shared_ptr<Clique> make_clique(const std::string& id, const DeviceList& devices);

  Host& host_;
  std::mutex mutex_;
  std::condition_variable settled_;
  std::map<std::string, std::shared_ptr<Meeting>> waiting_;
};

/// The id of the clique that a meeting makes for that color.
inline std::string id_of_color(const std::string& id, int color) {
  return id + "/" + std::to_string(color);
}

}  // namespace dp::detail::shim
