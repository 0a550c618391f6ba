#include "shim/unique_id.hpp"

#include <cstring>
#include <string_view>

#include "dp/detail/processes/launcher.hpp"

namespace dp::detail::shim {
namespace {

/// NCCL's ids start with that many random bytes, and go on with the address of a socket.
constexpr std::size_t secret_bytes = 8;
constexpr std::string_view own_mark = "dp: for one machine only";

}  // namespace

UniqueId make_own_id() {
  const CommunicatorId random = CommunicatorId::make();
  UniqueId id{};
  char* const mark = id.bytes.data() + secret_bytes;
  std::memcpy(id.bytes.data(), random.secret.data(), secret_bytes);
  std::memcpy(mark + own_mark.copy(mark, own_mark.size()), random.name.data(), random.name.size());
  return id;
}

bool is_own_id(const std::string& id) { return id.find(own_mark) == secret_bytes; }

std::string bytes_of(const UniqueId* ids, int count) {
  return {reinterpret_cast<const char*>(ids), count * sizeof(UniqueId)};
}

CommunicatorId meeting_id(const std::string& id) {
  CommunicatorId meeting = id_named(machine_name() + id.substr(secret_bytes));
  std::memcpy(meeting.secret.data(), id.data(), secret_bytes);
  return meeting;
}

}  // namespace dp::detail::shim
