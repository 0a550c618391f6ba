#pragma once

#include <array>
#include <cstdint>

#include "dp/detail/protocol/batch.hpp"
#include "dp/detail/protocol/launch.hpp"

namespace dp::detail::protocol {

/// What the threads of a block share. It has no initialisers, which shared memory does not allow.
struct Shared {
  ChannelState state;
  std::array<Boxes, most_ranks> boxes;         ///< A copy of Context::boxes.
  std::array<Vector, most_ranks> received;     ///< The latest signal from each rank.
  std::array<std::uint64_t, most_ranks> sums;  ///< Checksums of what goes to each rank.
  std::uint64_t total;                         ///< A sum over the block.
  std::uint64_t progress;                      ///< Context::progress when the channel was opened.
  std::uint32_t failure;  ///< Of the thread that gave up: its Cause << 8 | the culprit.
  RankSet bad_links;      ///< Found since the latest barrier.
  RankSet asking;         ///< The ranks that voted against a piece.
};

/// How long a wait may last, and whether it is a host thread that could end it.
struct Wait {
  std::uint64_t limit;
  Cause cause;
  bool on_host;
};

/// A GPU's clock can step back, when the driver sets it.
DP_DETAIL_HOST_DEVICE inline bool has_passed(std::uint64_t span, std::uint64_t since,
                                             std::uint64_t now) {
  return now >= since && now - since >= span;
}

/// One block's connection to the same channel of the other members.
///
/// A packet goes both to its receiver's inbox and to the sender's outbox, and the receiver takes
/// the first copy that proves itself. So packets arrive whatever a link does, and a bad link shows
/// as a copy that is missing.
///
/// Unless a member says otherwise, all threads of the block call it together. One that returns
/// false has failed the channel, after which the kernel only calls close().
template <class Block>
class Channel {
 public:
  /// `peer` matters only to a message channel.
  DP_DETAIL_HOST_DEVICE Channel(Block& block, Shared& shared, const Context& context,
                                unsigned number, RankSet members, unsigned peer)
      : block_(block),
        shared_(shared),
        context_(context),
        number_(number),
        members_(members),
        index_(context.layout.state_of(number, peer)) {}

  DP_DETAIL_HOST_DEVICE Block& block() const { return block_; }
  DP_DETAIL_HOST_DEVICE Shared& shared() const { return shared_; }
  DP_DETAIL_HOST_DEVICE const Context& context() const { return context_; }
  DP_DETAIL_HOST_DEVICE unsigned number() const { return number_; }
  DP_DETAIL_HOST_DEVICE unsigned rank() const { return static_cast<unsigned>(context_.rank); }
  DP_DETAIL_HOST_DEVICE unsigned ranks() const { return context_.layout.ranks; }
  DP_DETAIL_HOST_DEVICE RankSet members() const { return members_; }
  DP_DETAIL_HOST_DEVICE RankSet others() const { return members_ & ~only(rank()); }
  DP_DETAIL_HOST_DEVICE RankSet links() const { return links_; }
  DP_DETAIL_HOST_DEVICE bool leads() const { return first_peer(0) == 0; }
  DP_DETAIL_HOST_DEVICE ChannelStatus& status() const { return context_.statuses[index_]; }
  DP_DETAIL_HOST_DEVICE const Control& control() const { return context_.controls[index_]; }
  DP_DETAIL_HOST_DEVICE std::uint64_t headers() const { return headers_; }
  DP_DETAIL_HOST_DEVICE std::uint64_t steps() const { return steps_; }
  DP_DETAIL_HOST_DEVICE std::uint64_t next_step() { return ++steps_; }

  DP_DETAIL_HOST_DEVICE Wait arrival() const {
    return {context_.deadlines.caller, Cause::absent, true};
  }
  DP_DETAIL_HOST_DEVICE Wait transfer() const {
    return {context_.deadlines.transfer, Cause::silent, false};
  }
  DP_DETAIL_HOST_DEVICE Wait between_kernels() const {
    return {context_.deadlines.nccl, Cause::silent, true};
  }

  /// The areas through which `from` reaches `to`.
  DP_DETAIL_HOST_DEVICE Vector* inbox(unsigned from, unsigned to) const {
    return shared_.boxes[to].inbox + context_.layout.area(number_, from);
  }
  DP_DETAIL_HOST_DEVICE Vector* outbox(unsigned from, unsigned to) const {
    return shared_.boxes[from].outbox + context_.layout.area(number_, to);
  }

  /// Takes the channel for the call with this Signature. Reading which links to use costs a trip to
  /// the host, so without `fresh_links` that is done only now and then.
  DP_DETAIL_HOST_DEVICE bool open(std::uint64_t call, bool fresh_links) {
    call_ = call;
    bool fine = true;
    DP_DETAIL_ROLLED
    for (unsigned each = block_.thread(); each < ranks(); each += block_.threads()) {
      shared_.boxes[each] = block_.read(context_.boxes + each);
    }
    if (leads()) {
      const bool free = block_.try_lock(context_.busy + index_);
      ChannelState state = block_.read(context_.states + index_);
      const std::uint64_t progress = block_.read(context_.progress);
      if (fresh_links || state.headers % calls_per_refresh == 0) {
        state.links = static_cast<RankSet>(block_.load(&control().links)) & ~state.bad_links;
      }
      shared_.state = state;
      // After another channel's failure this call's input may be that call's undefined output.
      const bool failed = state.failed != 0 || has_failures(progress);
      fine = free && !failed;
      shared_.failure =
          !free ? failure(Cause::overlap, rank()) : (failed ? failure(Cause::stopped, rank()) : 0);
      shared_.progress = progress;
      shared_.bad_links = 0;
      shared_.asking = 0;
    }
    fine = !block_.any(!fine);
    headers_ = shared_.state.headers;
    steps_ = shared_.state.steps;
    links_ = shared_.state.links;
    return fine;
  }

  /// Saves the state. After a failure it tells the host, and holds the stream.
  DP_DETAIL_HOST_DEVICE void close(bool succeeded) {
    block_.sync();
    if (!leads()) return;
    const auto cause = static_cast<Cause>(shared_.failure >> 8);
    if (DP_DETAIL_RARELY(cause == Cause::overlap)) {
      // The state and the status belong to the other kernel.
      block_.store(&context_.status->overlap, call_);
      return hold();
    }
    ChannelState& state = shared_.state;
    if (succeeded) {
      block_.store(&status().totals.exchanges, state.totals.exchanges);
      block_.store(&status().totals.nccl_bytes, state.totals.nccl_bytes);
      block_.store(&status().totals.link_bytes, state.totals.link_bytes);
      block_.store(&status().totals.host_bytes, state.totals.host_bytes);
    } else if (cause != Cause::stopped) {
      block_.store(&status().culprit, std::uint64_t{shared_.failure & 0xff});
      block_.store(&status().call, call_);
      block_.release();
      block_.store(&status().cause, static_cast<std::uint64_t>(cause));
    }
    state.headers = headers_;
    state.steps = steps_;
    state.links = links_;
    state.failed = succeeded ? 0 : 1;
    block_.write(context_.states + index_, state);
    if (DP_DETAIL_RARELY(!succeeded)) hold();
    block_.write(context_.busy + index_, std::uint32_t{0});
  }

  /// Any thread may call this and the next on its own. The block learns of it in agree().
  DP_DETAIL_HOST_DEVICE bool fail(Cause cause, unsigned culprit) {
    block_.raise(shared_.failure, failure(cause, culprit));
    return false;
  }
  DP_DETAIL_HOST_DEVICE void retire_link(unsigned peer) {
    links_ &= ~only(peer);
    block_.merge(shared_.bad_links, only(peer));
    retired_ = true;
  }

  /// A barrier, which returns whether every thread was `fine`.
  DP_DETAIL_HOST_DEVICE bool agree(bool fine) {
    if (!DP_DETAIL_RARELY(block_.any(!fine || retired_))) return true;
    links_ &= ~shared_.bad_links;
    retired_ = false;
    if (leads()) {
      shared_.state.bad_links |= shared_.bad_links;
      block_.store(&status().bad_links, std::uint64_t{shared_.state.bad_links});
    }
    return !block_.any(!fine);
  }

  /// For one thread: sends a packet over the links to `receivers`, and to `host_area`. `at` is its
  /// place in an area.
  DP_DETAIL_HOST_DEVICE void put(RankSet receivers, Vector* host_area, unsigned at,
                                 std::uint64_t sequence, Vector data) const {
    const std::uint64_t key = key_of(rank(), at, sequence);
    const Packet packet{tagged(data.low, key), tagged(data.high, ~key)};
    const auto put_in = [&](Vector* area) {
      block_.store(area + at, packet.first);
      block_.store(area + context_.layout.second_half(at), packet.second);
    };
    DP_DETAIL_ROLLED
    for (RankSet rest = receivers & links_; rest != 0; rest &= rest - 1)
      put_in(inbox(rank(), block_.lowest(rest)));
    put_in(host_area);
  }

  /// For one thread: looks a few times for a packet for all from each of the `senders` among the
  /// batch's ranks, all at once. It says whether all have come.
  template <unsigned Size>
  DP_DETAIL_HOST_DEVICE bool look(Batch<Size>& ranks, RankSet senders, unsigned at) const {
    bool all = false;
    DP_DETAIL_ROLLED
    for (unsigned tries = 0; !all && tries < Block::quick_tries; ++tries) {
      std::array<Packet, Size> packets{};
      ranks.each([&](unsigned k) {
        const unsigned from = ranks.number(k);
        if (has(senders, from)) packets[k] = peek(from, outbox(from, from), at);
      });
      all = true;
      ranks.each([&](unsigned k) {
        const unsigned from = ranks.number(k);
        all = all && (!has(senders, from) || proves_itself(packets[k], key_of(from, at, headers_)));
        ranks.vectors[k] = {packets[k].first.low, packets[k].second.low};
      });
    }
    return all;
  }

  /// For one thread: waits for a packet, whose copy in the outbox is in `host_area`.
  DP_DETAIL_HOST_DEVICE bool await(unsigned from, const Vector* host_area, unsigned at,
                                   std::uint64_t sequence, Wait wait, Vector& data) {
    Packet peeked = peek(from, host_area, at);
    const std::uint64_t key = key_of(from, at, sequence);
    const bool linked = has(links_, from);
    std::uint64_t since = 0;
    bool noticed = false;
    DP_DETAIL_ROLLED
    for (unsigned tries = 1; !proves_itself(peeked, key); ++tries) {
      if (!DP_DETAIL_RARELY(tries % Block::quick_tries == 0)) {
        peeked = peek(from, host_area, at);
        continue;
      }
      // The clock is read first, so that a kernel which was merely suspended sees no timeout.
      const std::uint64_t now = block_.now();
      if (tries == Block::quick_tries) since = now;
      peeked = packet_at(host_area, at);
      if (proves_itself(peeked, key)) {
        if (linked && !arrives(from, at, key)) retire_link(from);
        break;
      }
      if (block_.load(&control().stopped) != 0) return fail(Cause::stopped, from);
      if (has_passed(wait.limit, since, now)) return fail(wait.cause, from);
      if (!noticed && has_passed(context_.deadlines.link, since, now)) {
        block_.store(awaited(from, wait), call_);
        noticed = true;
        continue;
      }
      block_.pause(since + (!noticed ? std::min(context_.deadlines.link, wait.limit) : wait.limit),
                   wait.on_host);
    }
    if (DP_DETAIL_RARELY(noticed)) block_.store(awaited(from, wait), std::uint64_t{0});
    data = {peeked.first.low, peeked.second.low};
    return true;
  }

  /// Sends `data_for(rank)` to each of `receivers`, on the thread that calls that.
  template <class Data>
  DP_DETAIL_HOST_DEVICE void signal(Signal kind, std::uint64_t sequence, RankSet receivers,
                                    Data data_for) const {
    const unsigned at = Layout::signal_at(kind, sequence);
    DP_DETAIL_ROLLED
    for (unsigned to = first_peer(0); to < ranks(); to += block_.threads()) {
      if (has(receivers, to)) put(only(to), outbox(rank(), to), at, sequence, data_for(to));
    }
  }

  /// Waits for a signal from each of `senders`, and has its thread call `use(rank, data)`.
  template <class Use>
  DP_DETAIL_HOST_DEVICE bool await_all(Signal kind, std::uint64_t sequence, RankSet senders,
                                       Wait wait, Use use) {
    const unsigned at = Layout::signal_at(kind, sequence);
    bool fine = true;
    DP_DETAIL_ROLLED
    for (unsigned from = first_peer(1); fine && from < ranks(); from += block_.threads()) {
      if (!has(senders, from)) continue;
      Vector data{};
      fine = await(from, outbox(from, rank()), at, sequence, wait, data);
      if (fine) use(from, data);
    }
    return agree(fine);
  }

  /// Sends `mine` to every member, and leaves what each sent in Shared::received. `meanwhile` runs
  /// while the headers travel, and headers() is their sequence number by then. A rank that has
  /// every header knows that all have finished with the ones before, so two slots are enough.
  template <class Meanwhile>
  DP_DETAIL_HOST_DEVICE bool swap_headers(Vector mine, Wait wait, Meanwhile meanwhile) {
    const std::uint64_t sequence = ++headers_;
    signal(Signal::header, sequence, others(), [mine](unsigned) { return mine; });
    meanwhile();
    if (leads()) shared_.received[rank()] = mine;
    return await_all(Signal::header, sequence, others(), wait,
                     [&](unsigned from, Vector data) { shared_.received[from] = data; });
  }

  /// Waits until every member has made the same call. `launched` says whether this one has an NCCL
  /// call or copies queued, and `launchers` becomes those that have.
  template <class Meanwhile>
  DP_DETAIL_HOST_DEVICE bool meet(std::uint64_t hash, bool launched, Wait wait, RankSet& launchers,
                                  Meanwhile meanwhile) {
    const Vector mine{call_, hash << 1 | (launched ? 1 : 0)};
    if (!swap_headers(mine, wait, meanwhile)) return false;
    bool differs = false;
    DP_DETAIL_ROLLED
    for (unsigned member = block_.thread(); member < ranks(); member += block_.threads()) {
      const Vector header = has(members_, member) ? shared_.received[member] : mine;
      differs = differs || header.low != mine.low || header.high != mine.high;
    }
    launchers = launched ? members_ : 0;
    if (!DP_DETAIL_RARELY(block_.any(differs))) return true;
    launchers = 0;
    DP_DETAIL_ROLLED
    for (unsigned member = 0; member < ranks(); ++member) {
      if (has(members_, member) && (shared_.received[member].high & 1) != 0)
        launchers |= only(member);
    }
    const bool matching = calls_like(rank()) == members_;
    if (!matching && leads()) blame_mismatch();
    block_.sync();
    return matching;
  }

  /// The sum of every thread's part.
  DP_DETAIL_HOST_DEVICE std::uint64_t total_of(std::uint64_t part) const {
    if (leads()) shared_.total = 0;
    block_.sync();
    block_.add(shared_.total, part);
    block_.sync();
    const std::uint64_t total = shared_.total;
    block_.sync();
    return total;
  }

 private:
  static constexpr unsigned calls_per_refresh = 16;

  /// Numbers the threads downwards, from the last but `skipped` warps. The last warp signals and
  /// the one before it waits, so both overlap the work of the first ones, which have data in any
  /// call.
  DP_DETAIL_HOST_DEVICE unsigned first_peer(unsigned skipped) const {
    const unsigned threads = block_.threads();
    return (2 * threads - 1 - skipped * block_.warp_threads() - block_.thread()) % threads;
  }

  DP_DETAIL_HOST_DEVICE static std::uint32_t failure(Cause cause, unsigned culprit) {
    return static_cast<std::uint32_t>(cause) << 8 | culprit;
  }

  DP_DETAIL_HOST_DEVICE std::uint64_t key_of(unsigned from, unsigned at,
                                             std::uint64_t sequence) const {
    const std::uint64_t place = std::uint64_t{number_ * most_ranks + from + 1} << 32 | at;
    return sequence * 0x9e3779b97f4a7c15U + place * 0xbf58476d1ce4e5b9U;
  }
  DP_DETAIL_HOST_DEVICE Packet packet_at(const Vector* area, unsigned at) const {
    return {block_.load(area + at), block_.load(area + context_.layout.second_half(at))};
  }
  DP_DETAIL_HOST_DEVICE Packet peek(unsigned from, const Vector* host_area, unsigned at) const {
    return packet_at(has(links_, from) ? inbox(from, rank()) : host_area, at);
  }
  DP_DETAIL_HOST_DEVICE static bool proves_itself(const Packet& packet, std::uint64_t key) {
    return ((packet.first.high ^ tagged(packet.first.low, key).high) |
            (packet.second.high ^ tagged(packet.second.low, ~key).high)) == 0;
  }

  /// Whether the copy in the inbox follows the one in the outbox. It need not if the host has
  /// retired the link, but then that link is no news.
  DP_DETAIL_HOST_DEVICE bool arrives(unsigned from, unsigned at, std::uint64_t key) const {
    for (const std::uint64_t since = block_.now();;) {
      const bool late = has_passed(context_.deadlines.link, since, block_.now());
      if (proves_itself(packet_at(inbox(from, rank()), at), key)) return true;
      if (late || !has(static_cast<RankSet>(block_.load(&control().links)), from)) return false;
      block_.pause(since + context_.deadlines.link, false);
    }
  }

  /// Every call has a block on one of these.
  DP_DETAIL_HOST_DEVICE bool is_first_channel() const {
    const Layout& layout = context_.layout;
    return number_ == 0 || number_ == layout.first_message_channel(0, 1) ||
           number_ == layout.first_message_channel(1, 0);
  }
  DP_DETAIL_HOST_DEVICE std::uint64_t* awaited(unsigned from, Wait wait) const {
    if (wait.cause != Cause::absent || !is_first_channel()) return &status().awaited[from];
    const bool sending = number_ == context_.layout.first_message_channel(rank(), from);
    return &context_.status->awaited[number_ == 0 ? 0 : (sending ? 1 : 2)][from];
  }

  DP_DETAIL_HOST_DEVICE RankSet calls_like(unsigned model) const {
    RankSet alike = 0;
    DP_DETAIL_ROLLED
    for (unsigned member = 0; member < ranks(); ++member) {
      if (!has(members_, member)) continue;
      const Vector a = shared_.received[member];
      const Vector b = shared_.received[model];
      if (a.low == b.low && a.high >> 1 == b.high >> 1) alike |= only(member);
    }
    return alike;
  }

  /// Blames the first rank outside the largest set that agrees. Every rank finds the same one.
  DP_DETAIL_HOST_DEVICE void blame_mismatch() {
    unsigned witness = 0;
    unsigned most = 0;
    for (unsigned member = 0; member < ranks(); ++member) {
      const unsigned count = has(members_, member) ? block_.ones(calls_like(member)) : 0;
      if (count > most) witness = member;
      most = std::max(most, count);
    }
    const unsigned culprit = block_.lowest(members_ & ~calls_like(witness));
    call_ = shared_.received[witness].low;
    block_.store(&status().culprit_call, shared_.received[culprit].low);
    block_.store(&status().witness, std::uint64_t{witness});
    fail(Cause::mismatch, culprit);
  }

  /// Keeps later work from running on bad bytes, until the program knows or the process is ended.
  DP_DETAIL_HOST_DEVICE void hold() const {
    block_.store(&context_.status->held, std::uint64_t{1});
    if (context_.deadlines.grace == Deadlines::no_hold) return;
    for (const std::uint64_t since = block_.now();;) {
      const bool late = has_passed(context_.deadlines.grace, since, block_.now());
      if (block_.load(&control().released) != 0) return;
      if (late) return block_.trap();
      block_.pause(since + context_.deadlines.grace, true);
    }
  }

  Block& block_;
  Shared& shared_;
  const Context& context_;
  unsigned number_;
  RankSet members_;
  unsigned index_;
  std::uint64_t call_ = 0;
  // Every thread has its own copy of these three, and after agree() they are all the same.
  std::uint64_t headers_ = 0;
  std::uint64_t steps_ = 0;
  RankSet links_ = 0;
  bool retired_ = false;  // This thread has retired a link that the others may not know of.
};

}  // namespace dp::detail::protocol
