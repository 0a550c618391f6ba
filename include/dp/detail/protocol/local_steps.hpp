#pragma once

#include <cstdint>
#include <type_traits>

#include "dp/detail/protocol/accumulator.hpp"
#include "dp/detail/protocol/tensors.hpp"

namespace dp::detail::protocol {

/// Runs a LocalStep on all segments but the last, which is the step's operand. It involves no other
/// rank, and waits for nothing.
template <class Block>
class LocalSteps {
 public:
  DP_DETAIL_HOST_DEVICE LocalSteps(Block& block, const Arguments& call, const Segment* segments)
      : block_(block), call_(call), segments_(segments), count_(call.segment_count - 1) {}

  DP_DETAIL_HOST_DEVICE void run() const {
    switch (call_.local_step) {
      case LocalStep::scale:
        return scale();
      case LocalStep::zero:
        return each(call_.vectors, [&](std::uint64_t i) { tensors().write(i, 0, Vector{}); });
      case LocalStep::narrow:
        return narrow();
      case LocalStep::widen:
        return widen();
      case LocalStep::checksum:
        return checksum();
      default:
        return visit_type(call_.dtype, [&](auto type) {
          using T = decltype(type);
          if constexpr (sizeof(T) > 1 && !std::is_integral_v<T>) {
            call_.local_step == LocalStep::squares ? this->template squares<T>()
                                                   : this->template multiply<T>();
          }
        });
    }
  }

 private:
  DP_DETAIL_HOST_DEVICE Tensors<Block> tensors() const { return {block_, segments_, count_}; }
  DP_DETAIL_HOST_DEVICE const Segment& operand() const { return segments_[count_]; }
  template <class T>
  DP_DETAIL_HOST_DEVICE static T* at(std::uint64_t address) {
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  /// Visits this thread's numbers below `end`.
  template <class Visit>
  DP_DETAIL_HOST_DEVICE void each(std::uint64_t end, Visit visit) const {
    DP_DETAIL_ROLLED
    for (std::uint64_t i = block_.index() * block_.threads() + block_.thread(); i < end;
         i += std::uint64_t{call_.blocks} * block_.threads()) {
      visit(i);
    }
  }

  DP_DETAIL_HOST_DEVICE void scale() const {
    std::uint64_t bits = operand().input != 0 ? Tensors<Block>(block_, &operand(), 1).read(0, 0).low
                                              : operand().stride_or_call;
    for (unsigned bytes = call_.element_bytes; bytes < sizeof bits; bytes *= 2)
      bits |= bits << 8 * bytes;
    each(call_.vectors, [&](std::uint64_t i) {
      VectorReduction<> reducer(call_.dtype, call_.reduction, call_.divisor);
      reducer.add(tensors().read(i, 0));
      if (call_.reduction == Reduction::product) reducer.add({bits, bits});
      tensors().write(i, 0, reducer.result());
    });
  }

  template <class T>
  DP_DETAIL_HOST_DEVICE void multiply() const {
    const auto factor = static_cast<Accumulator<T>>(recast<double>(operand().stride_or_call));
    each(call_.vectors, [&](std::uint64_t i) {
      auto elements = recast<Elements<T>>(tensors().read(i, 0));
      for (T& element : elements) element = T(static_cast<Accumulator<T>>(element) * factor);
      tensors().write(i, 0, recast<Vector>(elements));
    });
  }

  DP_DETAIL_HOST_DEVICE void narrow() const {
    each(call_.vectors / 2, [&](std::uint64_t i) {
      const Vector* const from = at<Vector>(segments_->input) + 2 * i;
      const auto low = recast<Elements<float>>(block_.read(from));
      const auto high = recast<Elements<float>>(block_.read(from + 1));
      Elements<BFloat16> both;
      for (std::size_t k = 0; k < low.size(); ++k) {
        both[k] = BFloat16(low[k]);
        both[low.size() + k] = BFloat16(high[k]);
      }
      block_.write(at<Vector>(segments_->output) + i, recast<Vector>(both));
    });
  }

  DP_DETAIL_HOST_DEVICE void widen() const {
    each(call_.vectors / 2, [&](std::uint64_t i) {
      const auto both = recast<Elements<BFloat16>>(block_.read(at<Vector>(segments_->input) + i));
      Elements<float> low;
      Elements<float> high;
      for (std::size_t k = 0; k < low.size(); ++k) {
        low[k] = static_cast<float>(both[k]);
        high[k] = static_cast<float>(both[low.size() + k]);
      }
      Vector* const to = at<Vector>(segments_->output) + 2 * i;
      block_.write(to, recast<Vector>(low));
      block_.write(to + 1, recast<Vector>(high));
    });
  }

  /// Each warp has a sum of its own, because atomic additions would round differently in each run.
  template <class T>
  DP_DETAIL_HOST_DEVICE void squares() const {
    double sum = 0;
    each(call_.vectors, [&](std::uint64_t i) {
      for (const T element : recast<Elements<T>>(tensors().read(i, 0))) {
        const double value = static_cast<Accumulator<T>>(element);
        sum += value * value;
      }
    });
    sum = block_.warp_sum(sum);
    if (block_.thread() % block_.warp_threads() != 0) return;
    double* const own = at<double>(operand().input) + block_.index() * most_local_warps +
                        block_.thread() / block_.warp_threads();
    block_.write(own, block_.read(own) + sum);
  }

  DP_DETAIL_HOST_DEVICE void checksum() const {
    DP_DETAIL_ROLLED
    for (unsigned k = 0; k < count_; ++k) {
      const Tensors<Block> tensor(block_, segments_ + k, 1);
      std::uint64_t sum = 0;
      each(vectors_in(segments_[k].bytes), [&](std::uint64_t i) {
        const Vector vector = tensor.read(i, 0);
        sum += hash64(vector.low, 2 * i) + hash64(vector.high, 2 * i + 1);
      });
      if (sum != 0) block_.fetch_add(at<std::uint64_t>(segments_[k].output), sum);
    }
  }

  Block& block_;
  const Arguments& call_;
  const Segment* segments_;
  unsigned count_;
};

}  // namespace dp::detail::protocol
