#include "dp/torch/store.hpp"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <vector>

namespace dp {
namespace detail::libtorch {
namespace {

constexpr const char* torchrun_call = "dp::from_torchrun";

std::string launcher_variable(const char* name, const char* if_unset = nullptr) {
  const char* value = std::getenv(name);
  if (value != nullptr && *value != 0) return value;
  if (if_unset != nullptr) return if_unset;
  throw InvalidArgument(torchrun_call, name,
                        "is not set. Start the program with torchrun --no-python");
}

int launcher_number(const char* name, int least, int most) {
  const std::string text = launcher_variable(name);
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && *end == 0 && number >= least && number <= most) return number;
  throw InvalidArgument(torchrun_call, name,
                        "is '" + text + "', and must be a number from " + std::to_string(least) +
                            " to " + std::to_string(most));
}

/// A store may hold the keys of an earlier call, or of a run that failed at any point. So each rank
/// posts a new name, under which rank 0 tells it this call's prefix.
std::string agree_on_prefix(c10d::Store& store, int rank, int size, const Options& options) {
  std::random_device random;
  std::string own = "dp/" + std::to_string(random()) + "-" + std::to_string(random()) + "/";
  const auto posted = [](int each) { return "dp/rank/" + std::to_string(each); };
  if (rank != 0) {
    store.set(posted(rank), own);
    std::string prefix = store.get_to_str(own);
    store.set(prefix + std::to_string(rank), own);
    return prefix;
  }
  const auto deadline = std::chrono::steady_clock::now() + options.caller_timeout;
  for (int each = 1; each < size; ++each) {
    while (!store.check({own + std::to_string(each)})) {
      if (store.check({posted(each)})) store.set(store.get_to_str(posted(each)), own);
      if (std::chrono::steady_clock::now() > deadline) {
        throw Timeout("dp::from_store: rank " + std::to_string(each) +
                      " did not come to the store in time (DP_CALLER_TIMEOUT).");
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  return own;
}

}  // namespace
}  // namespace detail::libtorch

Communicator from_store(c10d::Store& store, int rank, int size, std::optional<Device> device,
                        const Options& options) {
  std::string prefix;
  int rounds = 0;
  const auto key = [&](int each) {
    return prefix + std::to_string(rounds) + "/" + std::to_string(each);
  };
  const auto all_gather = [&](const void* mine, void* all, std::size_t bytes) {
    if (rounds++ == 0) prefix = detail::libtorch::agree_on_prefix(store, rank, size, options);
    const auto* const first = static_cast<const std::uint8_t*>(mine);
    store.set(key(rank), std::vector(first, first + bytes));
    for (int each = 0; each < size; ++each) {
      std::vector<std::uint8_t> theirs = store.get(key(each));
      theirs.resize(bytes);
      std::copy(theirs.begin(), theirs.end(), static_cast<std::uint8_t*>(all) + each * bytes);
    }
  };
  // Rank 0 may be the store's server, so it stays until the others have read their last key.
  const auto leave = [&] {
    if (prefix.empty()) return;
    ++rounds;
    if (rank != 0) return store.set(key(rank), std::vector<std::uint8_t>(1));
    for (int each = 1; each < size; ++each) store.get(key(each));
  };
  try {
    Communicator communicator =
        Communicator::from_all_gather(all_gather, rank, size, device, options);
    leave();
    return communicator;
  } catch (const Error&) {
    leave();
    throw;
  }
}

Communicator from_torchrun(std::optional<Device> device, const Options& options) {
  using detail::libtorch::launcher_number;
  using detail::libtorch::launcher_variable;
  const int size = launcher_number("WORLD_SIZE", 1, 1024);
  const int rank = launcher_number("RANK", 0, size - 1);
  c10d::TCPStoreOptions settings;
  settings.port = static_cast<std::uint16_t>(launcher_number("MASTER_PORT", 1, UINT16_MAX));
  settings.isServer = rank == 0 && launcher_variable("TORCHELASTIC_USE_AGENT_STORE", "") != "True";
  settings.waitWorkers = false;
  settings.multiTenant = true;
  settings.timeout = std::chrono::duration_cast<std::chrono::milliseconds>(options.caller_timeout);
  const auto store =
      c10::make_intrusive<c10d::TCPStore>(launcher_variable("MASTER_ADDR"), settings);
  return from_store(*store, rank, size, device, options);
}

}  // namespace dp
