#include "support/rig.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "dp/replicator.hpp"
#include "support/machine_checks.hpp"
#include "support/traffic_checker.hpp"

namespace dp::test {
namespace {

std::map<std::string, std::shared_ptr<void>>& kept_objects() {
  static std::map<std::string, std::shared_ptr<void>> objects;
  return objects;
}

class EndKeptObjects : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;
  void testRunEnded(const Catch::TestRunStats&) override { kept_objects().clear(); }
};

sim::Machine machine_for(const Case& which) {
  sim::Description description = sim::preset(which.preset);
  description.seed = which.seed;
  description.nccl.shares_gpus = which.nccl_shares_gpus;
  // The seeds go through what CUDA's documents leave open.
  description.quirks.incapable_code = which.seed % 2 == 0 ? 217 : 101;
  description.quirks.pinned_free_waits = which.seed % 3 != 0;
  description.quirks.peer_changes_wait = which.seed % 4 == 0;
  return sim::Machine(description);
}

}  // namespace

CATCH_REGISTER_LISTENER(EndKeptObjects)

struct Rig::OwnStreams {
  std::mutex mutex;
  std::vector<std::shared_ptr<CUstream_st>> list;
};

Rig::Rig(const Case& which) : case_(which), streams_(std::make_shared<OwnStreams>()) {
  if (!which.preset.empty()) machine_ = machine_for(which);
  platform_ = machine_ ? simulated_platform(*machine_) : real_platform();
}

Rig::Rig(const sim::Machine& machine, DeviceList devices)
    : case_{machine.description().name,
            devices.empty() ? machine.devices() : std::move(devices),
            {all_transports.begin(), all_transports.end()},
            machine.description().seed},
      machine_(machine),
      platform_(simulated_platform(machine)),
      streams_(std::make_shared<OwnStreams>()) {}

Rig::~Rig() { replicator_.reset(); }

Device Rig::device(int rank) const { return devices()[(rank % size() + size()) % size()]; }

Options Rig::options() const {
  Options options;
  options.backend = platform_->backend();
  options.transports = case_.transports;
  options.bucket_bytes = bucket_bytes;
  options.staging_bytes = staging_bytes;
  options.measure_budget = Duration::zero();  // Tests assert the routes of the fixed order.
  options.log = nullptr;
  return options;
}

Replicator& Rig::replicator() {
  if (!replicator_) replicator_ = replicator_with(case_.transports);
  return *replicator_;
}

std::shared_ptr<Replicator> Rig::replicator_with(const std::vector<Transport>& transports) const {
  Options chosen = options();
  chosen.transports = transports;
  if (machine_) return std::make_shared<Replicator>(devices(), chosen);
  std::shared_ptr<void>& shared = kept_objects()[to_string(Case{"", devices(), transports})];
  if (!shared) shared = std::make_shared<Replicator>(devices(), chosen);
  return std::static_pointer_cast<Replicator>(shared);
}

std::shared_ptr<void>& Rig::kept(const std::string& name) const {
  return kept_objects()[name + " on " + to_string(case_)];
}

Buffer Rig::buffer(Device device, DType dtype, const Shape& shape, const Placement& placement) {
  return {platform_, device, dtype, shape, placement, next_seed()};
}

std::vector<Buffer> Rig::buffers(DType dtype, const Shape& shape, const Placement& placement) {
  std::vector<Buffer> list;
  for (const Device gpu : devices()) list.push_back(buffer(gpu, dtype, shape, placement));
  return list;
}

std::vector<Memory> Rig::kinds(Device device) const {
  std::vector<Memory> offered{Memory::pinned, Memory::pageable};
  if (!device.is_host()) offered = {Memory::device};
  for (const Memory kind : {Memory::pool, Memory::vmm, Memory::managed}) {
    if (device.is_host() && kind != Memory::managed) continue;
    if (platform_->offers(device, kind)) offered.push_back(kind);
  }
  return offered;
}

Bytes Rig::read(const TensorView& tensor) const {
  if (tensor.elements() == 0) return {};
  const ByteRange range = byte_range_of(tensor);
  const Bytes all = platform_->download(
      tensor.device(), static_cast<std::byte*>(tensor.data()) + range.begin, range.bytes());
  return read_elements(tensor, all.data() - range.begin);
}

void Rig::write(const TensorView& tensor, const Bytes& values) const {
  if (tensor.elements() == 0) return;
  const ByteRange range = byte_range_of(tensor);
  std::byte* const lowest = static_cast<std::byte*>(tensor.data()) + range.begin;
  Bytes all = platform_->download(tensor.device(), lowest, range.bytes());
  write_elements(tensor, all.data() - range.begin, values);
  platform_->upload(tensor.device(), lowest, all);
}

Streams Rig::streams() {
  const std::lock_guard lock(streams_->mutex);
  Streams list;
  for (const Device gpu : devices()) {
    list.push_back(streams_->list.emplace_back(shared_stream(gpu)).get());
  }
  return list;
}

std::shared_ptr<CUstream_st> Rig::shared_stream(Device device) const {
  return {platform_->create_stream(device), [platform = platform_, device](Stream stream) {
            platform->destroy_stream(device, stream);
          }};
}

void Rig::finish() {
  replicator_.reset();
  if (!machine_) return;
  CHECK(machine_->drain());
  CHECK(violations_on(*machine_) == "");
  CHECK(leaks_on(*machine_) == "");
}

void for_each_rig(const std::function<void(Rig&)>& body, Coverage coverage) {
  const std::vector<Case> list = cases(coverage);
  if (list.empty()) SKIP("There is no GPU.");
  bool ran = false;
  for (const Case& which : list) {
    INFO(to_string(which));
    Rig rig(which);
    const Routes routes(rig, which.transports);
    if (routes.joined) {
      expect_construction(rig.replicator().report(), routes);
      // Caught here, so that the failure names its case and the other cases still run.
      CHECK_NOTHROW(body(rig));
      ran = true;
    } else {
      static std::set<std::string> refused;  // Once is enough where a try takes real time.
      if (rig.machine() || refused.insert(to_string(which)).second) {
        CHECK_THROWS_AS(rig.replicator(), TransferError);
      }
    }
    rig.finish();
  }
  if (!ran) SKIP("The transports allowed cannot join these ranks.");
}

}  // namespace dp::test
