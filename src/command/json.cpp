#include "command/command.hpp"
#include "dp/detail/values/version_text.hpp"

namespace dp::command {

Json devices_json(const std::vector<Device>& devices) {
  Json list = Json::array();
  for (const Device device : devices) list.push_back(device.ordinal());
  return list;
}

Json gpus_json(const Topology& topology) {
  Json list = Json::array();
  for (const Gpu& gpu : topology.gpus) {
    Json& entry = list.emplace_back();
    entry["id"] = gpu.device.ordinal();
    entry["name"] = gpu.name;
    entry["bus_id"] = gpu.bus_id;
    entry["compute_capability"] = gpu.compute_capability;
    entry["memory_bytes"] = gpu.memory_bytes;
  }
  return list;
}

Json links_json(const Target& target, const std::vector<LinkReport>& links) {
  std::map<std::pair<Device, Device>, const LinkReport*> ordered;
  for (const LinkReport& link : links)
    ordered[{link.a, link.b}] = ordered[{link.b, link.a}] = &link;
  Json list = Json::array();
  for (const auto& [ends, link] : ordered) {
    Json& entry = list.emplace_back();
    entry["from"] = ends.first.ordinal();
    entry["to"] = ends.second.ordinal();
    entry["kind"] = to_string(link->link);
    entry["peer_access"] = link->link.capable;
    const bool assumed = target.assumes(link->a, link->b);
    entry["peer_access_assumed"] = assumed;
    entry["state"] = to_string(link->state);
    entry["reason"] = assumed && !link->link.capable ? assumed_incapable : link->reason;
    entry["bytes_per_second"] = link->bytes_per_second > 0 ? Json(link->bytes_per_second) : Json();
    entry["slow"] = link->slow;
    entry["bypassed"] = link->bypassed;
  }
  return list;
}

Json versions_json(const Versions& versions) {
  const auto cuda = [](int version) {
    return version > 0 ? Json(cuda_version_text(version)) : Json();
  };
  Json entry;
  entry["driver"] = cuda(versions.driver);
  entry["runtime"] = cuda(versions.runtime);
  entry["nccl"] = versions.nccl > 0 ? Json(nccl_version_text(versions.nccl)) : Json();
  entry["nccl_path"] = versions.nccl_path;
  return entry;
}

Json fallbacks_json(const std::vector<Fallback>& fallbacks) {
  Json list = Json::array();
  for (const Fallback& fallback : fallbacks) {
    Json& entry = list.emplace_back();
    entry["cause"] = to_string(fallback.cause);
    entry["devices"] = devices_json(fallback.devices);
    entry["code"] = fallback.code;
    entry["reason"] = fallback.reason;
  }
  return list;
}

Json findings_json(const std::vector<Finding>& findings) {
  Json list = Json::array();
  for (const Finding& finding : findings) {
    Json& entry = list.emplace_back();
    entry["severity"] = to_string(finding.severity);
    entry["id"] = finding.id;
    entry["summary"] = finding.summary;
    entry["evidence"] = finding.evidence;
    entry["cause"] = finding.cause;
    entry["guess"] = finding.guess;
    entry["remedy"] = finding.remedy;
    entry["setting"] = finding.setting;
    entry["devices"] = devices_json(finding.devices);
  }
  return list;
}

void print_json(const char* command, bool simulated, const Json& body, std::ostream& out) {
  Json answer{{"version", 1}, {"command", command}, {"simulated", simulated}};
  answer.update(body);
  // Paths and settings need not be UTF-8.
  out << answer.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace dp::command
