#pragma once

#include <cstdint>
#include <vector>

#include "dp/detail/driver/driver.hpp"
#include "dp/tensor.hpp"

namespace dp::detail::diagnosis {

/// A range of GPU memory and what belongs in it. The same seed gives the same bytes or terms.
struct TestPattern {
  static constexpr int copied = -1;  ///< Random bytes.
  static constexpr int summed = -2;  ///< The sum of every rank's term, which is exact in any order.

  Device device = 0;
  void* data = nullptr;
  std::uint64_t bytes = 0;
  DType dtype = DType::float32;
  std::uint64_t seed = 0;
  int rank = copied;  ///< Whose term of a sum, or one of the above.
  int ranks = 1;
};

/// Whether TestPattern can hold terms and sums of this dtype.
bool is_summable(DType dtype);

/// The tensors of a call whose results are checked. It fills and reads them with plain copies, not
/// the code under test, and waits for those for the transfer timeout.
class TestTensors {
 public:
  /// Spoils the outputs, so that only a later run can make them right.
  void overwrite_outputs() const;
  std::uint64_t wrong_bytes() const;

 protected:
  enum class Side : std::uint8_t { input, output };

  /// The same `salt` gives the same patterns.
  TestTensors(Options options, int ranks, std::uint64_t salt)
      : options_(std::move(options)), ranks_(ranks), salt_(salt) {}

  /// Allocates a tensor as `slices` equal patterns, whose seeds count up from `key`.
  Tensor add(Side side, Device device, DType dtype, const Shape& shape, int content,
             std::uint64_t key, int slices);
  /// Writes the inputs, and spoils the outputs.
  void fill() const;

 private:
  Options options_;
  int ranks_;
  std::uint64_t salt_;
  std::vector<Tensor> tensors_;
  std::vector<TestPattern> inputs_;
  std::vector<TestPattern> outputs_;
};

/// Throws Unrecoverable if the queue is not empty within `limit`.
void drain_queue(Driver& driver, Queue queue, Duration limit);

}  // namespace dp::detail::diagnosis
