#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "backends.h"
#include "reward.h"

// One copy for each instruction set, picked when the module loads.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define MID_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default"), flatten))
#else
#define MID_VECTORISED
#endif

namespace mid_fast {
namespace {

struct Thread {
  static constexpr int size = 1, lane = 0;
  int sum(int value) const { return value; }
  int min(int value) const { return value; }
  void sync() const {}
};

// Counting makes a pass over the gallery for each match; past this many, counting digits is quicker.
constexpr int kMostMatchesToCount = 160;
// Below this many scores, waking a second thread costs more than it saves.
constexpr int64_t kFewestScoresToShare = 1 << 14;

// A query's scores, contiguous. Dropped items and the padding are NaN, which is ahead of nothing.
template <class T>
struct PackedRow {
  const T* scores;
  const int* previous;
  int size;

  T score(int item) const { return scores[item]; }
  bool kept(int) const { return true; }
};

template <class T>
class Ranker {
  using Key = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  struct Entry {
    Key key;
    int item;
  };
  static constexpr int kBlock = 32;  // rows are padded to this, so that the counting loops have no scalar tail
  static constexpr T kDropped = std::numeric_limits<T>::quiet_NaN();

 public:
  explicit Ranker(int gallery) : size_(gallery), scores_((gallery + kBlock - 1) / kBlock * kBlock, kDropped) {}

  // `last` is the gallery's last item of the query's identity, or -1.
  MID_VECTORISED Metrics rank(const QueryRow<T>& row, int last, bool identity_cmc) {
    T* scores = scores_.data();
    const PackedRow<T> packed{scores, row.previous, size_};
    if (row.stride == 1)
      for (int item = 0; item < size_; ++item) scores[item] = row.sign * row.scores[item];
    else
      for (int item = 0; item < size_; ++item) scores[item] = row.score(item);
    if (has_nan(Thread{}, packed)) return undefined_metrics();

    if (row.cameras && row.drop_all) {
      const int64_t camera = row.camera, *cameras = row.cameras;
      for (int item = 0, size = size_; item < size; ++item)
        scores[item] = cameras[item] == camera ? kDropped : scores[item];
    }
    matches_.clear();
    for (int item = last; item >= 0; item = row.previous[item]) {
      if (row.kept(item))
        matches_.push_back(item);
      else
        scores[item] = kDropped;
    }
    const Tally tally = matches_.size() <= kMostMatchesToCount ? count() : count_digits(row);
    return finish(Thread{}, packed, tally, identity_cmc);
  }

 private:
  // count_ranks, with the tie rule hoisted out of the loops: before the match's block ties are ahead, after it not.
  Tally count() {
    const T* scores = scores_.data();
    const int matches = matches_.size(), padded = scores_.size();
    int ranks[kMostMatchesToCount];
    for (int m = 0; m < matches; ++m) {
      const int match = matches_[m], block = match / kBlock * kBlock;
      const T score = scores[match];
      int items = 0;
#pragma GCC unroll 4
      for (int item = 0; item < block; ++item) items += scores[item] >= score;
      for (int i = 0; i < kBlock; ++i) items += ahead(scores[block + i], block + i, score, match);
#pragma GCC unroll 4
      for (int item = block + kBlock; item < padded; ++item) items += scores[item] > score;
      ranks[m] = items + 1;
    }
    Tally tally;
    for (int m = 0; m < matches; ++m) {
      int order = 0;
      for (int other = 0; other < matches; ++other) order += ranks[other] <= ranks[m];
      tally.add(matches_[m], order, ranks[m]);
    }
    return tally;
  }

  // Counts digits in place of items: a stable pass for each digit of the key puts the row in order, in linear time.
  Tally count_digits(const QueryRow<T>& row) {
    constexpr int kBits = 11, kDigits = 1 << kBits;
    entries_.resize(size_);
    int kept = 0;
    for (int item = 0; item < size_; ++item) {
      entries_[kept] = {key(scores_[item]), item};
      kept += scores_[item] == scores_[item];
    }
    entries_.resize(kept);
    spare_.resize(kept);
    for (size_t shift = 0; shift < 8 * sizeof(T); shift += kBits) {
      int starts[kDigits + 1] = {};
      for (const Entry& entry : entries_) ++starts[(entry.key >> shift) % kDigits + 1];
      std::partial_sum(starts, starts + kDigits, starts);
      for (const Entry& entry : entries_) spare_[starts[(entry.key >> shift) % kDigits]++] = entry;
      entries_.swap(spare_);
    }

    int matches = 0;
    for (int place = 0; place < kept; ++place) {  // without a branch, which would be a coin toss
      spare_[matches].item = place;
      matches += row.same(entries_[place].item);
    }
    Tally tally;
    for (int m = 0; m < matches; ++m) tally.add(entries_[spare_[m].item].item, m + 1, spare_[m].item + 1);
    return tally;
  }

  // An integer that rises as the score falls, the same for both zeros.
  static Key key(T score) {
    constexpr Key sign = Key(1) << (8 * sizeof(T) - 1);
    score += T(0);
    Key bits;
    std::memcpy(&bits, &score, sizeof bits);
    return bits & sign ? bits : ~bits & ~sign;
  }

  const int size_;
  std::vector<T> scores_;
  std::vector<int> matches_;
  std::vector<Entry> entries_, spare_;
};

// Links each gallery item to the one before it of the same identity; returns each query's end of that chain.
template <class T>
std::vector<int> link_identities(const RankProblem<T>& p) {
  std::vector<int> ends(p.batches * p.queries);
  std::unordered_map<int64_t, int> last;
  for (int64_t batch = 0; batch < p.batches; ++batch) {
    last.clear();
    for (int item = 0; item < p.gallery; ++item) {
      int& seen = last.try_emplace(p.gallery_ids[batch * p.gallery + item], -1).first->second;
      p.previous[batch * p.gallery + item] = seen;
      seen = item;
    }
    for (int64_t index = batch * p.queries; index < (batch + 1) * p.queries; ++index) {
      const auto found = last.find(p.query_ids[index]);
      ends[index] = found == last.end() ? -1 : found->second;
    }
  }
  return ends;
}

}  // namespace

template <class T>
void rank_cpu(const RankProblem<T>& p, int threads) {
  const std::vector<int> ends = link_identities(p);
  const int64_t rows = ends.size();
#pragma omp parallel num_threads(threads) if (rows * p.gallery >= kFewestScoresToShare)
  {
    Ranker<T> ranker(p.gallery);
#pragma omp for schedule(guided, 8)
    for (int64_t index = 0; index < rows; ++index)
      store(p, index, ranker.rank(QueryRow<T>(p, index), ends[index], p.identity_cmc));
  }
}

template void rank_cpu(const RankProblem<float>&, int);
template void rank_cpu(const RankProblem<double>&, int);

MID_VECTORISED static double pair_reward(const RewardProblem& p, int pair, float* scores) {
  double terms[kRewardTerms];
  for (int term = 0; term < kRewardTerms; ++term) terms[term] = reward_term(Thread{}, p, pair, term, scores);
  return combine_terms(terms);
}

void reward_cpu(const RewardProblem& p, int threads) {
#pragma omp parallel num_threads(threads) if (int64_t(kRewardTerms) * p.pairs * p.pairs >= kFewestScoresToShare)
  {
    std::vector<float> scores(p.pairs);
#pragma omp for
    for (int pair = 0; pair < p.pairs; ++pair) p.reward[pair] = float(pair_reward(p, pair, scores.data()));
  }
}

}  // namespace mid_fast
