#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "dp/detail/values/geometry.hpp"
#include "dp/replica.hpp"

namespace dp::detail {

/// Gradients of one dtype that lie together and are reduced together.
struct GradientBucket {
  DType dtype;
  DType value_dtype;           ///< Of their parameters. Only with sharding.
  std::uint64_t unit = 0;      ///< Tensors and shares start at multiples of this many elements.
  std::uint64_t elements = 0;  ///< With the padding, which holds zeros.
  std::uint64_t filled = 0;    ///< The elements without the padding.
  std::uint64_t offset = 0;    ///< In bytes, among all gradients.
  std::uint64_t value_offset = 0;
  std::size_t last = 0;  ///< The parameter whose gradient backward should produce last.

  std::uint64_t share(int ranks) const { return round_up(divide_up(elements, ranks), unit); }
};

/// Where each parameter's gradient lies, and with sharding its values. It leaves room for the
/// shares of fewer ranks, so that a shrink moves nothing.
struct BucketLayout {
  struct Parameter {
    DType dtype;  ///< Of its gradient.
    DType value_dtype;
    std::uint64_t elements;
    std::size_t bucket = 0;   ///< The one that it starts in.
    std::uint64_t first = 0;  ///< Its first element there.
  };

  /// Backward is taken to produce the gradients from the last to the first.
  BucketLayout(std::vector<Parameter> given, const ReplicaOptions& options, int ranks)
      : parameters(std::move(given)) {
    std::vector<GradientBucket> groups;
    std::map<std::pair<DType, DType>, std::size_t> open;
    for (std::size_t i = parameters.size(); i-- > 0;) {
      Parameter& parameter = parameters[i];
      const std::pair key(parameter.dtype, options.shard ? parameter.value_dtype : parameter.dtype);
      std::size_t& number = open.try_emplace(key, groups.size()).first->second;
      if (number == groups.size() ||
          (groups[number].elements + parameter.elements) * size_of(key.first) >
              options.bucket_bytes) {
        number = groups.size();
        groups.push_back({key.first, key.second,
                          arena_alignment / std::min(size_of(key.first), size_of(key.second))});
      }
      GradientBucket& group = groups[number];
      parameter.bucket = number;
      parameter.first = group.elements;
      group.elements += round_up(parameter.elements, group.unit);
      group.filled += parameter.elements;
      group.last = i;
    }

    std::vector<std::size_t> starts;
    for (GradientBucket& group : groups) {
      const std::uint64_t room = group.elements + (options.shard ? ranks * group.unit : 0);
      group.offset = std::exchange(bytes, bytes + room * size_of(group.dtype));
      if (options.shard)
        group.value_offset =
            std::exchange(value_bytes, value_bytes + room * size_of(group.value_dtype));
      starts.push_back(buckets.size());
      // With sharding no tensor is cut, so that a rank has one shard of each.
      add_cut(group, options.shard ? group.elements
                                   : round_up(divide_up(options.bucket_bytes, size_of(group.dtype)),
                                              group.unit));
    }
    for (Parameter& parameter : parameters) parameter.bucket = starts[parameter.bucket];
  }

  /// The elements [first, end) of a parameter that are in a rank's share. With sharding.
  std::pair<std::uint64_t, std::uint64_t> shard_of(const Parameter& parameter, int rank,
                                                   int ranks) const {
    const std::uint64_t share = buckets[parameter.bucket].share(ranks);
    const auto within = [&](std::uint64_t position) {
      return std::clamp(position, parameter.first, parameter.first + parameter.elements) -
             parameter.first;
    };
    return {within(rank * share), within((rank + 1) * share)};
  }

  std::vector<Parameter> parameters;
  std::vector<GradientBucket> buckets;  ///< By offset.
  std::uint64_t bytes = 0;
  std::uint64_t value_bytes = 0;

 private:
  /// Only a group of one tensor can have more than `most` elements.
  void add_cut(const GradientBucket& group, std::uint64_t most) {
    for (std::uint64_t done = 0; done < group.elements; done += most) {
      GradientBucket& bucket = buckets.emplace_back(group);
      bucket.offset += done * size_of(group.dtype);
      bucket.elements = std::min(most, group.elements - done);
      bucket.filled = std::min(most, group.filled - done);
    }
  }
};

}  // namespace dp::detail
