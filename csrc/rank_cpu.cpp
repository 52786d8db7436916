// rank.h's counting, arranged for one thread with wide vectors: each row is copied once, as integer keys.
#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <vector>

#include "backends.h"
#include "rank_loops.h"

namespace mid_fast {
namespace {

// Counting makes a pass over the gallery for each match; past this many, counting digits is quicker.
constexpr int kMostMatchesToCount = 256;

int padded(int size) { return (size + kBlock - 1) / kBlock * kBlock; }

// Numbers a gallery's labels from 0. std::unordered_map's look-ups would take a fifth of a small gallery's time.
class Numbering {
 public:
  Numbering(const int64_t* labels, int size) : numbers(padded(size)) {
    if (!labels) size = 0;
    while ((int64_t(1) << bits_) < 4 * int64_t(size)) ++bits_;
    table_.assign(size_t(1) << bits_, {0, -1});
    for (int item = 0; item < size; ++item) {
      auto& [label, number] = table_[place(labels[item])];
      if (number < 0) label = labels[item], number = count++;
      numbers[item] = number;
    }
  }
  int number_of(int64_t label) const { return table_[place(label)].second; }  // -1 if the gallery lacks it

  std::vector<int> numbers;  // of each item
  int count = 0;

 private:
  size_t place(int64_t label) const {
    size_t at = uint64_t(label) * 0x9E3779B97F4A7C15 >> (64 - bits_);
    while (table_[at].second >= 0 && table_[at].first != label) at = (at + 1) & (table_.size() - 1);
    return at;
  }
  int bits_ = 1;
  std::vector<std::pair<int64_t, int>> table_;
};

// One batch's gallery, with each identity's items together: those of identity i are items[starts[i] to starts[i + 1]].
struct Gallery {
  Numbering identities, cameras;
  std::vector<int> starts, items;

  Gallery(const int64_t* ids, const int64_t* camera_ids, int size)
      : identities(ids, size), cameras(camera_ids, size), starts(identities.count + 2), items(size) {
    for (int item = 0; item < size; ++item) ++starts[identities.numbers[item] + 2];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int item = 0; item < size; ++item) items[starts[identities.numbers[item] + 1]++] = item;
  }
};

template <class T>
class Ranker {
  using Key = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  using Digits = std::make_unsigned_t<Key>;
  struct Entry {
    Digits digits;
    int item;
  };
  static constexpr Key kDropped = std::numeric_limits<Key>::min();  // below every score's key, and so ahead of none

 public:
  explicit Ranker(const RankProblem<T>& problem)
      : p_(problem), size_(problem.gallery), padded_(padded(size_)), memory_(padded_ + kBlock, kDropped),
        scratch_(padded_ + kBlock), seen_(size_, -1) {
    keys_ = memory_.data() + -reinterpret_cast<uintptr_t>(memory_.data()) % 64 / sizeof(Key);  // on a cache line
  }

  // Ranks the queries from `begin` to `end` of one batch.
  template <class Loops>
  void rank(const Gallery& gallery, int64_t batch, int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      const T* scores = p_.scores + batch * p_.batch_stride + query * p_.query_stride;
      store(p_, batch * p_.queries + query, rank_one<Loops>(gallery, scores, batch * p_.queries + query));
    }
  }

 private:
  template <class Loops>
  Metrics rank_one(const Gallery& gallery, const T* scores, int64_t index) {
    const int camera = p_.query_cameras ? gallery.cameras.number_of(p_.query_cameras[index]) : -1;
    const int* cameras = gallery.cameras.numbers.data();
    const int dropped_camera = p_.drop_all ? camera : -1;
    const bool all_numbers = p_.gallery_stride == 1 ? pack(scores, 1, cameras, dropped_camera)
                                                    : pack(scores, p_.gallery_stride, cameras, dropped_camera);
    if (!all_numbers) return undefined_metrics();
    const int identity = gallery.identities.number_of(p_.query_ids[index]);
    if (identity < 0) return Tally{}.metrics();

    const int* matches = &gallery.items[gallery.starts[identity]];
    int count = gallery.starts[identity + 1] - gallery.starts[identity];
    if (camera >= 0) {
      int kept = 0;
      for (int m = 0; m < count; ++m) {  // without a branch, which would be a coin toss
        const bool dropped = cameras[matches[m]] == camera;
        keys_[matches[m]] = dropped * kDropped + !dropped * keys_[matches[m]];
        scratch_[kept] = matches[m];
        kept += !dropped;
      }
      matches = scratch_.data(), count = kept;
    }
    const Tally tally = count <= kMostMatchesToCount ? count_items<Loops>(matches, count, scores + p_.query_stride)
                                                     : count_digits(gallery.identities.numbers.data(), identity);
    Metrics metrics = tally.metrics();
    if (p_.identity_cmc && tally.first > 1) metrics.first_rank = identity_rank<Loops>(gallery.identities, tally, index);
    return metrics;
  }

  // Fills the keys, without the items of `camera`. Returns false if any score is NaN.
  bool pack(const T* __restrict scores, int64_t stride, const int* __restrict cameras, int camera) {
    Key* __restrict keys = keys_;
    const T sign = p_.sign;
    const int size = size_;
    Key not_a_number = 0;
    for (int item = 0; item < size; ++item) {
      const T score = sign * scores[item * stride] + T(0);  // the sum makes both zeros one
      Key bits;
      std::memcpy(&bits, &score, sizeof bits);
      const Key key = bits < 0 ? bits ^ std::numeric_limits<Key>::max() : bits;
      keys[item] = cameras[item] == camera ? kDropped : key;
      not_a_number |= score != score ? -1 : 0;
    }
    return !not_a_number;
  }

  template <class Loops>
  Tally count_items(const int* matches, int count, const T* next_scores) {
    constexpr int kLanes = 16;
    int ahead[kMostMatchesToCount + kLanes];
    Loops::count_ahead(keys_, padded_, matches, count, ahead, reinterpret_cast<const char*>(next_scores));
    Tally tally;
    if (count <= 4) {  // too few for vectors
      for (int m = count; m < 4; ++m) ahead[m] = size_;
      for (int m = 0; m < count; ++m) {
        const int own = ahead[m], order = (ahead[0] <= own) + (ahead[1] <= own) + (ahead[2] <= own) + (ahead[3] <= own);
        tally.add(matches[m], order, own + 1);
      }
      return tally;
    }
    int orders[kMostMatchesToCount + kLanes];
    std::fill_n(ahead + count, kLanes, 0);
    for (int start = 0; start < count; start += kLanes) {
      int lanes[kLanes] = {};
      for (int other = 0; other < count; ++other)
#pragma GCC unroll 1
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += ahead[other] <= ahead[start + lane];
      std::copy_n(lanes, kLanes, orders + start);
    }
    for (int m = 0; m < count; ++m) tally.add(matches[m], orders[m], ahead[m] + 1);
    return tally;
  }

  // Counts digits in place of items: a stable pass for each digit of the key puts the row in order, in linear time.
  Tally count_digits(const int* identities, int identity) {
    constexpr int kBits = 11, kDigits = 1 << kBits;
    entries_.resize(size_);
    int kept = 0;
    for (int item = 0; item < size_; ++item) {
      entries_[kept] = {Digits(keys_[item] ^ std::numeric_limits<Key>::max()), item};  // they rise as the score falls
      kept += keys_[item] != kDropped;
    }
    entries_.resize(kept);
    spare_.resize(kept);
    for (size_t shift = 0; shift < 8 * sizeof(T); shift += kBits) {
      int starts[kDigits + 1] = {};
      for (const Entry& entry : entries_) ++starts[(entry.digits >> shift) % kDigits + 1];
      std::partial_sum(starts, starts + kDigits, starts);
      for (const Entry& entry : entries_) spare_[starts[(entry.digits >> shift) % kDigits]++] = entry;
      entries_.swap(spare_);
    }

    int matches = 0;
    for (int place = 0; place < kept; ++place) {
      scratch_[matches] = place;
      matches += identities[entries_[place].item] == identity;
    }
    Tally tally;
    for (int m = 0; m < matches; ++m) tally.add(entries_[scratch_[m]].item, m + 1, scratch_[m] + 1);
    return tally;
  }

  // The first match's rank when each identity counts once. An identity is new unless `seen_` has this query's index.
  template <class Loops>
  int identity_rank(const Numbering& numbering, const Tally& tally, int64_t index) {
    const int* identities = numbering.numbers.data();
    if constexpr (Loops::kMostLabelsInBits > 0)
      if (numbering.count <= Loops::kMostLabelsInBits)
        return 1 + Loops::labels_ahead(keys_, padded_, tally.first_item, identities);
    const Key key = keys_[tally.first_item];
    int* leaders = scratch_.data();
    int found = Loops::labels_above(keys_, padded_, key, identities, leaders);
    for (int item = 0; found < tally.first - 1; ++item)  // the rest of those ahead are ties
      if (keys_[item] == key) leaders[found++] = identities[item];
    int64_t* seen = seen_.data();
    int rank = 1;
    for (int leader = 0; leader < found; ++leader) {
      rank += seen[leaders[leader]] != index;
      seen[leaders[leader]] = index;
    }
    return rank;
  }

  const RankProblem<T>& p_;
  const int size_, padded_;
  std::vector<Key> memory_;
  Key* keys_;
  std::vector<int> scratch_;
  std::vector<int64_t> seen_;
  std::vector<Entry> entries_, spare_;
};

template <class T>
MID_VECTORISED void rank_plainly(Ranker<T>& ranker, const Gallery& gallery, int64_t batch, int64_t begin, int64_t end) {
  ranker.template rank<PlainLoops>(gallery, batch, begin, end);
}

#ifdef MID_HAS_AVX512
MID_AVX512 void rank_in_avx512(Ranker<float>& ranker, const Gallery& gallery, int64_t batch, int64_t begin,
                               int64_t end) {
  ranker.rank<Avx512Loops>(gallery, batch, begin, end);
}
#endif

}  // namespace

template <class T>
void rank_cpu(const RankProblem<T>& p, int threads) {
  constexpr int64_t kQueriesATask = 16;
  auto rank = &rank_plainly<T>;
#ifdef MID_HAS_AVX512
  if constexpr (std::is_same_v<T, float>)
    if (use_avx512()) rank = &rank_in_avx512;
#endif
  std::vector<Gallery> galleries;
  for (int64_t start = 0, batch = 0; batch < p.batches; ++batch, start += p.gallery)
    galleries.emplace_back(p.gallery_ids + start, p.query_cameras ? p.gallery_cameras + start : nullptr, p.gallery);
  const int64_t tasks = (p.queries + kQueriesATask - 1) / kQueriesATask;
#pragma omp parallel num_threads(threads) if (p.batches * p.queries * p.gallery >= kFewestScoresToShare)
  {
    Ranker<T> ranker(p);
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < p.batches * tasks; ++task) {
      const int64_t batch = task / tasks, begin = task % tasks * kQueriesATask;
      rank(ranker, galleries[batch], batch, begin, std::min(begin + kQueriesATask, p.queries));
    }
  }
}

template void rank_cpu(const RankProblem<float>&, int);
template void rank_cpu(const RankProblem<double>&, int);

}  // namespace mid_fast
