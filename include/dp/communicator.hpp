#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "dp/communicator_id.hpp"
#include "dp/detail/api/call.hpp"
#include "dp/message.hpp"
#include "dp/options.hpp"
#include "dp/report.hpp"
#include "dp/stream.hpp"

namespace dp {
namespace detail {
class StreamGroup;
struct CommunicatorAccess;
struct PreparedState;
}  // namespace detail

/// An argument that is a tensor or a list of them. A list is coalesced. It refers to what it was
/// made from, so it is only for passing to a call.
class TensorOrList {
 public:
  // NOLINTBEGIN(google-explicit-constructor): each of these is a way to spell the argument.
  TensorOrList(const TensorView& tensor) : tensors_(tensor) {}
  TensorOrList(const TensorList& list) : tensors_(list) {}
  TensorOrList(std::initializer_list<TensorView> list) : own_(list), tensors_(own_) {}
  template <class T, class = std::enable_if_t<std::is_convertible_v<const T&, TensorView>>>
  TensorOrList(const std::vector<T>& list) : own_(list), tensors_(own_) {}
  template <class T>
  TensorOrList(T* /*pointer*/) {
    detail::refuse_pointer<T>();
  }
  // NOLINTEND(google-explicit-constructor)
  TensorOrList(const TensorOrList&) = delete;
  TensorOrList& operator=(const TensorOrList&) = delete;

 private:
  friend class Communicator;

  TensorList own_;
  detail::Tensors tensors_;
};

/// One rank's call on a Communicator, checked and planned once. It keeps alive the Communicator's
/// resources, and the storage of the dp::Tensors that its arguments are or are views of. It matches
/// the same call on other ranks, whether they prepared theirs or not. Copies are the same call.
class PreparedCall {
 public:
  /// Does nothing when it is enqueued.
  PreparedCall() = default;

  /// Does what the call itself would, and allocates no memory of any kind.
  void enqueue(Stream stream = nullptr) const;

 private:
  friend class Communicator;

  std::shared_ptr<const detail::PreparedState> state_;
  detail::MovedFrom moved_;
};

/// One rank's handle for collectives that are ordered on a stream. A call queues its work and
/// returns, allocates no GPU or pinned memory, and may be captured in a CUDA graph. Its tensors
/// must stay allocated until the stream has passed it. If NCCL or a link fails meanwhile, the
/// queued work itself falls back.
///
/// Ranks may have a process or a thread each, or one thread may call them in turn. Calls match in
/// order: every rank's Nth collective, and the Nth send from one rank to another with the Nth
/// receive between them. A rank's calls run in the order in which they were made, whatever their
/// streams.
///
/// Tensors lie on the rank's GPU and have no gaps. Where a tensor has a share for each rank, the
/// shares are equal and follow each other in row-major order. Of the tensors that only a root has,
/// other ranks' are not looked at.
///
/// A call that throws while its arguments are checked counts as never made. Any other failure is
/// final: calls that do not match, a rank that stays away for Options::caller_timeout, a process
/// that dies, or abort(). Every later call, check() and synchronize() then throws the same error,
/// and each rank's stream is held until that rank calls synchronize() or abort(). After
/// Options::error_grace without either, the kernel traps, so that later work never runs on bad
/// bytes unnoticed.
///
/// Copies are the same rank. The last handle to go waits for the calls that are queued, but not for
/// graphs, which must have finished by then.
class Communicator {
 public:
  /// One handle for each device, of which there are at most 32. It opens and probes the transports,
  /// and throws, as a Replicator's constructor does. The host is always allowed as a last resort.
  static std::vector<Communicator> all(DeviceList devices, Options options = {});

  // These make the one rank of a process. Each of `size` processes of one user calls the same
  // one, which waits for the others for up to Options::caller_timeout. Once they have met, it fails
  // on all or on none. Without a `device`, a machine's Nth rank takes GPU N modulo the number that
  // it sees.

  /// The processes are those on this machine that have the same id.
  static Communicator from_id(const CommunicatorId& id, int rank, int size,
                              std::optional<Device> device = std::nullopt, Options options = {});
  /// They are those of one run of torchrun, mpirun or srun, on one machine.
  static Communicator from_environment(std::optional<Device> device = std::nullopt,
                                       Options options = {});
  /// Puts the `bytes` at `mine` of every rank into `all`, in rank order.
  using AllGather = std::function<void(const void* mine, void* all, std::size_t bytes)>;
  /// They are those that `all_gather` reaches, on up to 32 machines. It is called several times,
  /// on this thread and only during this call.
  static Communicator from_all_gather(const AllGather& all_gather, int rank, int size,
                                      std::optional<Device> device = std::nullopt,
                                      const Options& options = {});

  int rank() const { return rank_; }
  /// The number of ranks.
  int size() const;
  Device device() const;

  void broadcast(const TensorOrList& tensor, int root, Stream stream = nullptr) const {
    enqueue({Kind::broadcast, tensor.tensors_, {}}, root, stream);
  }
  void broadcast(const TensorOrList& source, const TensorOrList& target, int root,
                 Stream stream = nullptr) const {
    enqueue({Kind::broadcast, source.tensors_, target.tensors_}, root, stream);
  }
  /// In place, `target` is the root's share of `source`. The same goes for all that have shares.
  void scatter(const TensorOrList& source, const TensorOrList& target, int root,
               Stream stream = nullptr) const {
    enqueue({Kind::scatter, source.tensors_, target.tensors_}, root, stream);
  }
  void gather(const TensorOrList& input, const TensorOrList& output, int root,
              Stream stream = nullptr) const {
    enqueue({Kind::gather, input.tensors_, output.tensors_}, root, stream);
  }
  void all_gather(const TensorOrList& input, const TensorOrList& output,
                  Stream stream = nullptr) const {
    enqueue({Kind::all_gather, input.tensors_, output.tensors_}, 0, stream);
  }
  void reduce(const TensorOrList& input, const TensorOrList& output, int root,
              Reduction reduction = Reduction::sum, Stream stream = nullptr) const {
    enqueue({Kind::reduce, input.tensors_, output.tensors_, reduction}, root, stream);
  }
  void all_reduce(const TensorOrList& tensor, Stream stream) const {
    all_reduce(tensor, Reduction::sum, stream);
  }
  void all_reduce(const TensorOrList& tensor, Reduction reduction = Reduction::sum,
                  Stream stream = nullptr) const {
    enqueue({Kind::all_reduce, tensor.tensors_, {}, reduction}, 0, stream);
  }
  void all_reduce(const TensorOrList& input, const TensorOrList& output,
                  Reduction reduction = Reduction::sum, Stream stream = nullptr) const {
    enqueue({Kind::all_reduce, input.tensors_, output.tensors_, reduction}, 0, stream);
  }
  void reduce_scatter(const TensorOrList& input, const TensorOrList& output,
                      Reduction reduction = Reduction::sum, Stream stream = nullptr) const {
    enqueue({Kind::reduce_scatter, input.tensors_, output.tensors_, reduction}, 0, stream);
  }
  /// No rank's stream passes it until every rank's has reached it.
  void barrier(Stream stream = nullptr) const { enqueue({Kind::barrier, {}, {}}, 0, stream); }

  /// The stream waits until `peer` receives, so ranks that send to each other need exchange().
  void send(const TensorView& tensor, int peer, Stream stream = nullptr) const {
    prepare_send(tensor, peer).enqueue(stream);
  }
  void receive(const TensorView& tensor, int peer, Stream stream = nullptr) const {
    prepare_receive(tensor, peer).enqueue(stream);
  }
  /// Up to 96 sends and receives at once, also between this rank and itself.
  void exchange(const std::vector<Message>& sends, const std::vector<Message>& receives,
                Stream stream = nullptr) const {
    prepare_exchange(sends, receives).enqueue(stream);
  }
  /// Sends inputs[i] to rank i, and receives outputs[i] from it. It is an exchange.
  void all_to_all(const TensorList& inputs, const TensorList& outputs,
                  Stream stream = nullptr) const {
    prepare_all_to_all(inputs, outputs).enqueue(stream);
  }

  // The same calls, for a loop. Preparing one involves no other rank.

  PreparedCall prepare_broadcast(const TensorOrList& tensor, int root) const {
    return prepare({Kind::broadcast, tensor.tensors_, {}}, root);
  }
  PreparedCall prepare_broadcast(const TensorOrList& source, const TensorOrList& target,
                                 int root) const {
    return prepare({Kind::broadcast, source.tensors_, target.tensors_}, root);
  }
  PreparedCall prepare_scatter(const TensorOrList& source, const TensorOrList& target,
                               int root) const {
    return prepare({Kind::scatter, source.tensors_, target.tensors_}, root);
  }
  PreparedCall prepare_gather(const TensorOrList& input, const TensorOrList& output,
                              int root) const {
    return prepare({Kind::gather, input.tensors_, output.tensors_}, root);
  }
  PreparedCall prepare_all_gather(const TensorOrList& input, const TensorOrList& output) const {
    return prepare({Kind::all_gather, input.tensors_, output.tensors_}, 0);
  }
  PreparedCall prepare_reduce(const TensorOrList& input, const TensorOrList& output, int root,
                              Reduction reduction = Reduction::sum) const {
    return prepare({Kind::reduce, input.tensors_, output.tensors_, reduction}, root);
  }
  PreparedCall prepare_all_reduce(const TensorOrList& tensor,
                                  Reduction reduction = Reduction::sum) const {
    return prepare({Kind::all_reduce, tensor.tensors_, {}, reduction}, 0);
  }
  PreparedCall prepare_all_reduce(const TensorOrList& input, const TensorOrList& output,
                                  Reduction reduction = Reduction::sum) const {
    return prepare({Kind::all_reduce, input.tensors_, output.tensors_, reduction}, 0);
  }
  PreparedCall prepare_reduce_scatter(const TensorOrList& input, const TensorOrList& output,
                                      Reduction reduction = Reduction::sum) const {
    return prepare({Kind::reduce_scatter, input.tensors_, output.tensors_, reduction}, 0);
  }
  PreparedCall prepare_barrier() const { return prepare({Kind::barrier, {}, {}}, 0); }
  PreparedCall prepare_send(const TensorView& tensor, int peer) const {
    return prepare_messages(Kind::send, {Message{tensor, peer}}, {}, "dp::Communicator::send",
                            "tensor", "");
  }
  PreparedCall prepare_receive(const TensorView& tensor, int peer) const {
    return prepare_messages(Kind::receive, {}, {Message{tensor, peer}}, "dp::Communicator::receive",
                            "", "tensor");
  }
  PreparedCall prepare_exchange(const std::vector<Message>& sends,
                                const std::vector<Message>& receives) const {
    return prepare_messages(Kind::all_to_all, sends, receives, "dp::Communicator::exchange",
                            "sends", "receives");
  }
  PreparedCall prepare_all_to_all(const TensorList& inputs, const TensorList& outputs) const;

  // These two are for small values on the host, such as a loss. They wait for every rank, so each
  // needs a thread or a process of its own. All ranks call them at the same place among their
  // calls.

  /// Every rank's value, in rank order.
  template <class T>
  std::vector<T> host_all_gather(const T& value) const {
    static_assert(std::is_trivially_copyable_v<T> && !std::is_same_v<T, bool>,
                  "the value travels as its bytes, into a std::vector; for a bool, pass an int");
    std::vector<T> values(size(), value);
    gather_bytes("dp::Communicator::host_all_gather", &value, values.data(), sizeof value);
    return values;
  }
  /// It reduces in rank order, so all ranks get the same bits.
  double host_all_reduce(double value, Reduction reduction = Reduction::sum) const;

  /// Throws the Communicator's error, if it has failed. It neither waits nor releases the stream.
  void check() const;
  /// Waits for this rank's calls, apart from those in graphs. If the Communicator has failed, it
  /// releases the rank's stream and throws.
  void synchronize() const;
  /// The same for all the work on a stream, such as a graph.
  void synchronize(Stream stream) const;
  /// Fails the Communicator with Aborted, and releases this rank's stream. Any thread may call it
  /// at any time. It does nothing on a handle that was moved from, or in a forked child.
  void abort(std::string_view reason = {}) const noexcept;

  /// Makes a Communicator of the ranks that give the same color, ordered by key and then by rank. A
  /// negative color gets none. Every rank must call it, and it waits for them.
  std::optional<Communicator> split(int color, int key = 0) const;
  /// The same for one thread that drives all ranks. The lists are by rank, and `keys` may be empty.
  static std::vector<std::optional<Communicator>> split(const std::vector<Communicator>& ranks,
                                                        const std::vector<int>& colors,
                                                        const std::vector<int>& keys = {});

  struct Shrunk;
  /// Ends this Communicator, releases the stream, and makes a new one of the processes that call it
  /// too. It waits until every other has done so or is gone, or until Options::caller_timeout. This
  /// rank's graphs must have finished. All ranks must be on one machine.
  Shrunk shrink() const;

  /// It covers this machine: the bytes and the fallbacks are all its ranks', and the operations
  /// this rank's.
  Report report() const;

 private:
  friend struct detail::CommunicatorAccess;
  using Kind = detail::CollectiveKind;

  Communicator(std::shared_ptr<detail::StreamGroup> group, int rank)
      : group_(std::move(group)), rank_(rank) {}

  detail::StreamGroup& group() const;
  void gather_bytes(const char* call, const void* mine, void* all, std::size_t bytes) const;
  void enqueue(const detail::Call& call, int root, Stream stream) const;
  PreparedCall prepare(const detail::Call& call, int root) const;
  PreparedCall prepare_messages(Kind kind, const std::vector<Message>& sends,
                                const std::vector<Message>& receives, const char* call,
                                const char* sends_name, const char* receives_name) const;

  std::shared_ptr<detail::StreamGroup> group_;
  int rank_;
};

struct Communicator::Shrunk {
  Communicator communicator;
  std::vector<int> survivors;  ///< By new rank, each one's old rank. They keep their order.
  /// How many collectives of the old Communicator every survivor completed. Each replay of one
  /// counts, and messages do not. The outputs of later calls are undefined.
  std::uint64_t completed;
};

/// The numbers of the samples that this rank takes of a data set, shuffled if there is a `seed`.
/// All ranks give the same seed, such as the epoch. They take turns through the data set, so their
/// Nth batches together are the same samples on any number of ranks. All get equally many, for
/// which the first few are taken again at the end.
std::vector<std::int64_t> share_of(std::int64_t samples, const Communicator& communicator,
                                   std::optional<std::uint64_t> seed = std::nullopt);

}  // namespace dp
