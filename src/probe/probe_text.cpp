#include <iomanip>
#include <sstream>
#include <type_traits>

#include "probe/communicator_record.hpp"
#include "probe/probe.hpp"
#include "values/text.hpp"

namespace dp::detail {
namespace {

/// Writes values as words or reads them back, so that one list of fields serves both ways.
class FieldCodec {
 public:
  FieldCodec() { text_.imbue(std::locale::classic()); }
  explicit FieldCodec(std::string_view line) : FieldCodec() {
    writing_ = false;
    // Any other line leaves nothing to read, so the first field fails.
    if (starts_with(line, probe_mark)) text_.str(std::string(line.substr(probe_mark.size())));
  }

  std::string line() const { return std::string(probe_mark) + text_.str(); }
  bool ok() const { return !text_.fail(); }

  template <class... Fields>
  void operator()(Fields&... fields) {
    (field(fields), ...);
  }

 private:
  template <class Word>
  void word(Word&& value) {
    if (writing_) {
      text_ << value << ' ';
    } else {
      text_ >> value;
    }
  }

  template <class T, std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>, int> = 0>
  void field(T& value) {
    auto wide = static_cast<std::int64_t>(value);
    word(wide);
    value = static_cast<T>(wide);
  }
  void field(double& value) { word(value); }
  void field(std::string& value) {
    std::replace(value.begin(), value.end(), '\n', ' ');
    word(std::quoted(value));
  }
  void field(Duration& value) {
    auto count = value.count();
    field(count);
    value = Duration(count);
  }
  void field(Device& value) {
    int ordinal = value.ordinal();
    field(ordinal);
    value = ordinal < 0 ? Device::host() : Device(ordinal);
  }
  template <class T>
  void field(std::optional<T>& value) {
    bool present = value.has_value();
    field(present);
    if (present) field(value ? *value : value.emplace());
  }
  template <class T>
  void field(std::vector<T>& items) {
    std::size_t count = items.size();
    field(count);
    for (std::size_t i = 0; i < count && ok(); ++i) {
      if (!writing_) grow(items);
      field(items[i]);
    }
  }
  template <class T>
  static void grow(std::vector<T>& items) {
    items.emplace_back();
  }
  static void grow(std::vector<Device>& items) { items.emplace_back(0); }
  static void grow(std::vector<GpuPair>& items) { items.emplace_back(0, 0); }

  void field(GpuPair& x) { (*this)(x.first, x.second); }
  void field(Link& x) { (*this)(x.kind, x.nvlinks, x.capable); }
  void field(Gpu& x) { (*this)(x.device, x.name, x.bus_id, x.compute_capability, x.memory_bytes); }
  void field(Card& x) {
    (*this)(x.name, x.bus_id, x.problem, x.mig, x.exclusive, x.width, x.max_width, x.bar1_bytes,
            x.bar1_used, x.power_limit_watts, x.processes_known, x.processes, x.process_bytes,
            x.generation, x.max_generation, x.pcie_replays, x.ecc_corrected, x.ecc_uncorrected,
            x.nvlink_errors, x.nvlinks, x.repair_due, x.throttled_by, x.fabric_problem);
  }
  void field(ProbeRequest& x) {
    (*this)(x.devices, x.libraries, x.links, x.operations, x.nccl, x.nccl_path, x.large_bytes,
            x.transfer_timeout, x.nccl_timeout, x.soak, x.done, x.avoided);
  }
  void field(ProbeStep& x) { (*this)(x.name, x.link); }
  void field(CardList& x) {
    (*this)(x.problem, x.driver_release, x.driver_path, x.runtime_path, x.cards);
  }
  void field(Environment& x) {
    (*this)(x.simulated, x.built_with_cuda, x.driver_version, x.runtime_version, x.mask,
            x.installed_gpus);
  }
  void field(FoundGpus& x) { (*this)(x.visible, x.ranks, x.topology.gpus, x.topology.links); }
  void field(NcclLibrary& x) { (*this)(x.problem, x.path, x.version, x.p2p_disabled); }
  void field(LinkReport& x) {
    (*this)(x.a, x.b, x.link, x.state, x.reason, x.bytes_per_second, x.slow);
  }
  void field(Fallback& x) { (*this)(x.cause, x.operation, x.devices, x.code, x.reason); }
  void field(TransportTrial& x) {
    (*this)(x.transport, x.unavailable, x.operations, x.runs, x.wrong, x.bytes, x.partly_staged);
  }
  void field(HostRate& x) { (*this)(x.device, x.to_host, x.from_host, x.together); }
  void field(ProbeFailure& x) { (*this)(x.step, x.kind, x.what, x.devices, x.cause, x.code); }
  void field(ProbeEnd& /*nothing*/) {}
  void field(CommunicatorRecord& x) {
    (*this)(x.pid, x.ranks, x.is_protected, x.devices, x.operations, x.last_route, x.fallbacks,
            x.in_one_process);
    for (std::uint64_t& bytes : x.bytes) field(bytes);
  }

  std::stringstream text_;
  bool writing_ = true;
};

template <std::size_t Index = 0>
std::optional<ProbeRecord> read_record(FieldCodec& codec, std::size_t index) {
  if constexpr (Index < std::variant_size_v<ProbeRecord>) {
    if (index != Index) return read_record<Index + 1>(codec, index);
    std::variant_alternative_t<Index, ProbeRecord> record;
    codec(record);
    if (codec.ok()) return ProbeRecord(std::move(record));
  }
  return std::nullopt;
}

template <class Value>
std::string line_of(Value& value) {
  FieldCodec codec;
  codec(value);
  return codec.line();
}

template <class Value>
std::optional<Value> value_in(std::string_view line) {
  FieldCodec codec(line);
  Value value;
  codec(value);
  return codec.ok() ? std::optional(value) : std::nullopt;
}

}  // namespace

std::string encode(ProbeRequest request) { return line_of(request); }
std::string encode(CommunicatorRecord record) { return line_of(record); }

std::string encode(const ProbeRecord& record) {
  FieldCodec codec;
  std::size_t index = record.index();
  std::visit([&](auto copy) { codec(index, copy); }, record);
  return codec.line();
}

std::optional<ProbeRequest> decode_request(std::string_view line) {
  return value_in<ProbeRequest>(line);
}

std::optional<CommunicatorRecord> decode_communicator(std::string_view line) {
  return value_in<CommunicatorRecord>(line);
}

std::optional<ProbeRecord> decode_record(std::string_view line) {
  FieldCodec codec(line);
  std::size_t index = 0;
  codec(index);
  return codec.ok() ? read_record(codec, index) : std::nullopt;
}

}  // namespace dp::detail
