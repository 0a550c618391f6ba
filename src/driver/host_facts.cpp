#include <ifaddrs.h>
#include <net/if.h>
#include <sys/klog.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "dp/detail/driver/inspector.hpp"
#include "values/files.hpp"
#include "values/text.hpp"

namespace dp::detail {
namespace {

namespace fs = std::filesystem;

/// Empty if it cannot be read.
std::string file_start(const fs::path& path, std::size_t most = 4096) {
  std::string text(most, '\0');
  std::ifstream in(path, std::ios::binary);
  in.read(text.data(), static_cast<std::streamsize>(most));
  text.resize(static_cast<std::size_t>(in.gcount()));
  return text;
}

bool file_has(const fs::path& path, const char* word) {
  return lower_case(file_start(path)).find(word) != std::string::npos;
}

bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

std::optional<std::uint64_t> read_shm_free(const fs::path& root) {
  struct statvfs space {};
  if (::statvfs((root / "dev/shm").c_str(), &space) != 0) {
    return is_there(root / "dev") ? std::optional<std::uint64_t>(0) : std::nullopt;
  }
  if (::access((root / "dev/shm").c_str(), W_OK) != 0) return 0;
  // A tmpfs without a limit has no blocks.
  std::optional<std::uint64_t> free;
  if (space.f_blocks != 0) free = std::uint64_t{space.f_bavail} * space.f_frsize;
  // Some sandboxes give made-up free space, and the true size only among the mount options.
  std::optional<std::uint64_t> size;
  std::ifstream mounts(root / "proc/mounts");
  for (std::string line; std::getline(mounts, line);) {
    if (line.find(" /dev/shm ") == std::string::npos) continue;
    size.reset();  // The last mount hides the others.
    const std::size_t at = line.find("size=");
    if (at == std::string::npos) continue;
    char* unit = nullptr;
    const std::uint64_t count = std::strtoull(&line[at + 5], &unit, 10);
    const std::size_t power = std::string_view("kmg").find(*unit);
    if (count != 0) size = power == std::string_view::npos ? count : count << (10 * (power + 1));
  }
  return free && size ? std::min(free, size) : free ? free : size;
}

/// The interfaces that NCCL would find: those that are running and have an IP address.
std::optional<std::vector<std::string>> live_interfaces() {
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, ::freeifaddrs);
  std::set<std::string> names;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if ((family == AF_INET || family == AF_INET6) && (each->ifa_flags & IFF_RUNNING) != 0) {
      names.insert(each->ifa_name);
    }
  }
  return std::vector<std::string>(names.begin(), names.end());
}

/// The interfaces that are up, for a copied tree, whose files give no addresses.
std::optional<std::vector<std::string>> listed_interfaces(const fs::path& root) {
  const auto names = names_in(root / "sys/class/net");
  if (!names) return std::nullopt;
  std::vector<std::string> up;
  for (const std::string& name : *names) {
    if (!file_has(root / "sys/class/net" / name / "operstate", "down")) up.push_back(name);
  }
  return up;
}

/// Whether a bridge's ACS redirects peer requests or completions. Only root is given the part of
/// the configuration space that says.
std::optional<bool> acs_redirects(const fs::path& bridge) {
  const std::string config = file_start(bridge / "config");
  if (config.size() < 256) return std::nullopt;
  const auto half = [&](std::size_t at) {
    return static_cast<unsigned char>(config[at]) | static_cast<unsigned char>(config[at + 1]) << 8;
  };
  constexpr int acs_id = 0x0d;
  constexpr int redirect_bits = 0x0c;
  std::size_t at = 256;
  for (int hops = 0; hops < 512 && at >= 256 && at + 8 <= config.size(); ++hops) {
    if (half(at) == acs_id) return (half(at + 6) & redirect_bits) != 0;
    at = half(at + 2) >> 4 & 0xffc;
  }
  return false;
}

/// Whether two of the kernel's masks of CPUs, such as "ff,00000000", are known to share none.
bool masks_are_disjoint(std::string_view a, std::string_view b) {
  for (auto x = a.rbegin(), y = b.rbegin(); x != a.rend() && y != b.rend(); ++x, ++y) {
    unsigned first = 0;
    unsigned second = 0;
    if (read_number({&*x, 1}, first, 16) && read_number({&*y, 1}, second, 16) &&
        (first & second) != 0) {
      return false;
    }
  }
  const auto has_cpu = [](std::string_view mask) {
    return mask.find_first_not_of("0,") != std::string_view::npos;
  };
  return has_cpu(a) && has_cpu(b);
}

std::string allowed_cpus(const fs::path& root) {
  std::ifstream status(root / "proc/self/status");
  std::string word;
  while (status >> word && word != "Cpus_allowed:") {
  }
  return status >> word ? word : "";
}

HostFacts::Slot read_slot(const fs::path& root, const Gpu& gpu) {
  HostFacts::Slot slot;
  slot.device = gpu.device;
  std::error_code error;
  const fs::path home =
      fs::canonical(root / "sys/bus/pci/devices" / sysfs_bus_id(gpu.bus_id), error);
  slot.in_sysfs = !error && !gpu.bus_id.empty();
  if (!slot.in_sysfs) return slot;

  read_number(trimmed(file_start(home / "numa_node")), slot.numa_node);
  slot.far_from_cpus =
      masks_are_disjoint(trimmed(file_start(home / "local_cpus")), allowed_cpus(root));

  if (!is_there(home / "iommu_group")) {
    slot.iommu_translates = false;
  } else if (is_there(home / "iommu_group/type")) {
    slot.iommu_translates = file_has(home / "iommu_group/type", "dma");
  } else {
    slot.iommu_translates = !file_has(root / "proc/cmdline", "iommu=pt");
  }

  std::vector<std::string> redirecting;
  for (fs::path up = home.parent_path(); up.has_relative_path() && is_there(up / "config");
       up = up.parent_path()) {
    const std::optional<bool> redirects = acs_redirects(up);
    if (!redirects) return slot;
    if (*redirects) redirecting.push_back(up.filename());
  }
  slot.acs_bridges = redirecting;
  return slot;
}

std::optional<int> count_gpus_on_bus(const fs::path& root) {
  const fs::path bus = root / "sys/bus/pci/devices";
  const auto names = names_in(bus);
  if (!names || names->empty()) return std::nullopt;
  return static_cast<int>(std::count_if(names->begin(), names->end(), [&](const std::string& id) {
    return file_has(bus / id / "vendor", "0x10de") && file_has(bus / id / "class", "0x03");
  }));
}

std::string read_kernel_module(const fs::path& root) {
  std::istringstream words(file_start(root / "proc/driver/nvidia/version"));
  for (std::string word; words >> word;) {
    if (word.find_first_not_of("0123456789.") == std::string::npos) return word;
  }
  return "";
}

void read_processes(const fs::path& root, HostFacts& host) {
  for (const std::string& name : names_in(root / "proc").value_or(std::set<std::string>())) {
    if (name.find_first_not_of("0123456789") != std::string::npos) continue;
    const ProcessStat process = ProcessStat::of(root / "proc" / name);
    if (process.state == 'Z') continue;  // A container without an init never reaps its zombies.
    host.processes[std::strtoll(name.c_str(), nullptr, 10)] =
        std::chrono::seconds(process.start / ::sysconf(_SC_CLK_TCK));
    if (starts_with(process.name, "nv-fabricmanage")) host.fabric_manager = true;
  }
  std::ifstream stat(root / "proc/stat");
  for (std::string line; std::getline(stat, line);) {
    if (line.rfind("btime ", 0) != 0) continue;
    const long long seconds = std::strtoll(&line[6], nullptr, 10);
    if (seconds > 0 && seconds < 1LL << 33) host.booted.emplace(std::chrono::seconds(seconds));
  }
}

/// Gives priority as NCCL does: to the environment, then the user's file, then the system's.
void read_settings(const fs::path& root, HostFacts& host) {
  const auto add = [&](const std::string& line, const char* prefix) {
    const std::size_t sign = line.find('=');
    if (sign == std::string::npos || line.rfind(prefix, 0) != 0) return;
    host.settings.emplace(line.substr(0, sign), line.substr(sign + 1));
  };
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    add(*entry, "NCCL_");
    add(*entry, "DP_");
  }
  const char* named = std::getenv("NCCL_CONF_FILE");
  const char* home = std::getenv("HOME");
  const fs::path own = named != nullptr ? named : fs::path(home ? home : "") / ".nccl.conf";
  for (const fs::path& file :
       {own.is_absolute() ? root / own.relative_path() : own, root / "etc/nccl.conf"}) {
    std::istringstream lines(file_start(file, 65536));
    for (std::string line; std::getline(lines, line);) add(line, "NCCL_");
  }
}

}  // namespace

std::string sysfs_bus_id(const std::string& bus_id) {
  std::string id = lower_case(bus_id);
  while (id.find(':') != std::string::npos && id.find(':') > 4 && id[0] == '0') id.erase(0, 1);
  return id;
}

HostFacts read_host(const std::string& root_name, gsl::span<const Gpu> gpus) {
  const fs::path root = root_name;
  HostFacts host;
  host.shm_free = read_shm_free(root);
  host.interfaces = root == "/" ? live_interfaces() : listed_interfaces(root);
  for (const Gpu& gpu : gpus) host.slots.push_back(read_slot(root, gpu));
  host.gpus_on_bus = count_gpus_on_bus(root);
  host.kernel_module = read_kernel_module(root);
  host.wsl = file_has(root / "proc/sys/kernel/osrelease", "microsoft");
  host.virtual_machine = file_has(root / "proc/cpuinfo", " hypervisor");
  host.nvswitch = is_there(root / "dev/nvidia-nvswitch0");
  read_processes(root, host);
  read_settings(root, host);
  return host;
}

std::optional<std::string> read_kernel_log(const std::string& root) {
  constexpr int most = 8 << 20;
  if (root != "/") {
    const fs::path file = fs::path(root) / "dev/kmsg";
    std::error_code error;
    // The device itself would wait for more lines.
    return fs::is_regular_file(file, error) ? std::optional(file_start(file, most)) : std::nullopt;
  }
  constexpr int read_all = 3;  // The latest lines, which stay in the log.
  std::string log(most, '\0');
  const int size = ::klogctl(read_all, log.data(), most);
  return size < 0 ? std::nullopt : std::optional(log.substr(0, size));
}

HostFacts Inspector::host(gsl::span<const Gpu> gpus) { return read_host("/", gpus); }

Inspector& inspector_of(Driver& driver) {
  // Never destroyed, so that it can be used from static destructors.
  static auto* const plain = new Inspector;
  auto* own = dynamic_cast<Inspector*>(&driver);
  return own != nullptr ? *own : *plain;
}

}  // namespace dp::detail
