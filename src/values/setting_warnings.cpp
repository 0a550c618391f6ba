#include "dp/detail/values/setting_warnings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>
#include <set>
#include <string_view>
#include <utility>

#include "values/text.hpp"

namespace dp::detail {
namespace {

constexpr std::array known_variables{"DP_AVOID_LINKS",   "DP_BUCKET_BYTES",  "DP_CALLER_TIMEOUT",
                                     "DP_ERROR_GRACE",   "DP_REPEATABLE",    "DP_COPY_ENGINES",
                                     "DP_CHILD_PROVER",  "DP_JOURNAL",       "DP_LOG",
                                     "DP_MAX_BUSY_GPUS", "DP_NCCL_LOCAL",    "DP_NCCL_MODE",
                                     "DP_NCCL_PATH",     "DP_NCCL_TIMEOUT",  "DP_PEER_CAP",
                                     "DP_PROVE",         "DP_STAGING_BYTES", "DP_TRANSFER_TIMEOUT",
                                     "DP_TRANSPORTS",    "DP_VERIFY",        "DP_MEASURE"};

/// Other names that people try, such as an Options field's, and the variables that they stand for.
constexpr std::array<std::pair<const char*, const char*>, 4> guessed_variables{
    {{"DP_VERIFY_EVERY", "DP_VERIFY"},
     {"DP_BUCKET_SIZE", "DP_BUCKET_BYTES"},
     {"DP_STAGING_SIZE", "DP_STAGING_BYTES"},
     {"DP_TIMEOUT", "DP_TRANSFER_TIMEOUT, DP_CALLER_TIMEOUT or DP_NCCL_TIMEOUT"}}};

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

/// Whether `name` is `known` in another case, with a slip or two, or with words added or left off
/// at the end. Short names must be closer, because other software also has variables that start
/// with DP_.
bool resembles(std::string_view name, std::string_view known) {
  std::string shorter = lower_case(name.substr(3));
  std::string longer = lower_case(known.substr(3));
  if (shorter.size() > longer.size()) shorter.swap(longer);
  if (shorter.size() < 5) return shorter == longer;
  if (starts_with(longer, shorter + '_')) return true;
  const bool shuffled =
      std::is_permutation(shorter.begin(), shorter.end(), longer.begin(), longer.end());
  return edit_distance(shorter, longer) <= (shorter.size() >= 8 || shuffled ? 2U : 1U);
}

/// The variable that an unknown one probably stands for, or null.
const char* meaning_of(std::string_view name) {
  if (std::count(known_variables.begin(), known_variables.end(), name) != 0) return nullptr;
  for (const char* known : known_variables) {
    if (resembles(name, known)) return known;
  }
  for (const auto& [guess, known] : guessed_variables) {
    if (resembles(name, guess)) return known;
  }
  return nullptr;
}

std::vector<std::string> variable_warnings() {
  std::vector<std::string> warnings;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('='));
    if (lower_case(name.substr(0, 3)) != "dp_" || name.size() == text.size() ||
        trimmed(text.substr(name.size() + 1)).empty()) {
      continue;
    }
    if (const char* meant = meaning_of(name)) {
      warnings.push_back(std::string(name) +
                         " is set, but dp reads no such variable. Did you mean " + meant + "?");
    }
  }
  return warnings;
}

std::string absent_link_warning(Device a, Device b, int gpus) {
  const std::string start = "DP_AVOID_LINKS or Options::avoid_links names " + pair_text(a, b) +
                            ", which avoids nothing: this process sees " + counted(gpus, "GPU") +
                            ", numbered from 0 within CUDA_VISIBLE_DEVICES";
  if (std::min(a, b).ordinal() >= gpus - 1) return start;
  return start +
         ". A pair is one link, not a range. List each link, or avoid them all with "
         "DP_TRANSPORTS=staged";
}

bool is_first_warning(const std::string& warning) {
  static std::mutex mutex;
  // It is never destroyed, since a static object's destructor may still construct a Replicator.
  static auto* const given = new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return given->insert(warning).second;
}

}  // namespace

std::vector<std::string> new_setting_warnings(const Options& options, int gpus) {
  std::vector<std::string> warnings = variable_warnings();
  for (const auto& [a, b] : options.avoid_links) {
    if (gpus != 0 && std::max(a, b).ordinal() >= gpus)
      warnings.push_back(absent_link_warning(a, b, gpus));
  }
  warnings.erase(std::stable_partition(warnings.begin(), warnings.end(), is_first_warning),
                 warnings.end());
  return warnings;
}

}  // namespace dp::detail
