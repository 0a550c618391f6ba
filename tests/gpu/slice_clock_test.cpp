#include <thread>

#include "dp/detail/driver/inspector.hpp"
#include "gpu_fixture.hpp"

namespace dp::gpu_test {

TEST_CASE("the slice clock runs no faster than time, and ends by itself", "[gpu]") {
  GpuFixture fixture;
  Driver& driver = fixture.driver;
  const auto clock = detail::inspector_of(driver).slice_clock(fixture.device, "test");
  REQUIRE(clock != nullptr);
  const Duration begin = driver.now();
  const Duration first = clock->start().value_or(Duration::max());
  const Duration second = clock->start().value_or(Duration::min());
  CHECK(first < second);
  CHECK(second <= driver.now() - begin);

  // A free waits for every kernel.
  void* block = nullptr;
  must(driver.allocate(fixture.device, 4 << 20, block));
  CHECK(driver.release(fixture.device, block, 10s).ok());
  while (clock->read()) std::this_thread::yield();
  CHECK(clock->start() > second);
}

}  // namespace dp::gpu_test
