#pragma once

#include <initializer_list>
#include <utility>
#include <vector>

struct CUstream_st;

namespace dp {

/// The same type as cudaStream_t. Null is a device's legacy default stream; code built for
/// per-thread default streams passes cudaStreamPerThread.
using Stream = CUstream_st*;

/// The caller's streams, one per rank, whose earlier work an operation waits for. An empty list
/// stands for each device's default stream.
class Streams : public std::vector<Stream> {
 public:
  Streams() = default;
  // NOLINTBEGIN(google-explicit-constructor): each of these is a way to spell the list.
  Streams(std::initializer_list<Stream> streams) : vector(streams) {}
  Streams(std::vector<Stream> streams) : vector(std::move(streams)) {}
  // NOLINTEND(google-explicit-constructor)
};

}  // namespace dp
