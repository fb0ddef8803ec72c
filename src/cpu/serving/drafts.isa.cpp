// One head of one sequence with drafts: replays its log, runs its tokens and logs them.
#include "cpu/serving/kernels.hpp"
#include "cpu/state.hpp"
#include "cpu/step.hpp"
#include "cpu/tokens.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

int64_t state_floats(const Problem& problem) {
  return int64_t{round_up(problem.key_dim, kPadding)} * round_up(problem.value_dim, kPadding);
}

void copy_floats(const float* source, int count, float* target) {
  __builtin_memcpy(target, source, sizeof(float) * count);
}

class DraftRunner {
 public:
  DraftRunner(const Problem& problem, const DraftWork& work, float* scratch)
      : problem_(problem),
        log_(work.log),
        work_{work.sequence_index, work.sequence, work.head, 0, problem.value_dim},
        keys_(round_up(problem.key_dim, kPadding)),
        columns_(round_up(problem.value_dim, kPadding)),
        layout_(record_layout(problem.key_dim, problem.value_dim, true, false)),
        state_{scratch, problem.state_layout == DELTARULE_STATE_KV ? columns_ : keys_,
               DELTARULE_F32, problem.state_layout},
        root_(scratch + state_floats(problem)),
        entries_(root_ + state_floats(problem)) {}

  void run(int64_t start_shift) const {
    load_state(start_shift);
    if (log_.replayed != 0) {
      replay(problem_.serving.log.entry(header(), 0), log_.replayed);
    }
    if (log_.stores_before) {
      save(final_block());
    }
    run_tokens();
    if (log_.stores_after) {
      save(final_block());
    }
    if (problem_.serving.log.takes_tokens()) {
      append_to_log();
    }
  }

 private:
  [[nodiscard]] LogHeader* header() const {
    return problem_.serving.log.header(work_.sequence.write_slot, work_.head);
  }
  [[nodiscard]] float* cells() const { return static_cast<float*>(state_.data); }
  [[nodiscard]] StateBlock final_block() const {
    return pool_block(problem_, problem_.final_state, work_.sequence.write_slot, work_);
  }
  void save(const StateBlock& target) const {
    copy_state(state_, target, problem_.key_dim, problem_.value_dim);
  }

  void load_state(int64_t shift) const {
    if (keys_ != problem_.key_dim || columns_ != problem_.value_dim) {
      copy_state({}, state_, keys_, columns_);
    }
    StateBlock start =
        pool_block(problem_, starting_pool(problem_), work_.sequence.read_slot, work_);
    if (start.present()) {
      start.data = static_cast<char*>(start.data) + shift * element_bytes(start.dtype);
    }
    copy_state(start, state_, problem_.key_dim, problem_.value_dim);
  }

  // Rounds as take_step() does.
  void replay_row(const float* entry, int row, float* cells) const {
    const float* key = entry + RecordLayout::kKey;
    const float* update = entry + layout_.value;
    const float* decays = entry + layout_.decay;
    const bool per_channel = entry[0] == kDecayPerChannel;
    if (state_.rows_are_keys()) {
      const Floats decay = broadcast(per_channel ? decays[row] : entry[0]);
      const Floats factor = broadcast(key[row]);
      for (int at = 0; at < columns_; at += kLanes) {
        store(cells + at, multiply_add(factor, load(update + at), decay * load(cells + at)));
      }
      return;
    }
    const Floats factor = broadcast(update[row]);
    const Floats head_decay = broadcast(entry[0]);
    for (int at = 0; at < keys_; at += kLanes) {
      const Floats decay = per_channel ? load(decays + at) : head_decay;
      store(cells + at, multiply_add(load(key + at), factor, decay * load(cells + at)));
    }
  }

  // Applies the entries whose bits are in `chosen`, to each row while it is in the L1 cache.
  void replay(const float* entries, uint32_t chosen) const {
    const int rows = state_.rows_are_keys() ? keys_ : columns_;
    for (int row = 0; row < rows; ++row) {
      for (uint32_t rest = chosen; rest != 0; rest &= rest - 1) {
        replay_row(entries + int64_t{__builtin_ctz(rest)} * layout_.query, row,
                   cells() + row * state_.row_stride);
      }
    }
  }

  // Returns to the state that a draft follows, unless that is the one before it.
  void rewind_for(int32_t token) const {
    const auto count = static_cast<int>(state_floats(problem_));
    if (token == 0) {
      copy_floats(cells(), count, root_);
      return;
    }
    const uint32_t ancestors = lineage_of(problem_, work_.sequence_index, token) & low_bits(token);
    if (ancestors != lineage_of(problem_, work_.sequence_index, token - 1)) {
      copy_floats(root_, count, cells());
      replay(entries_, ancestors);
    }
  }

  void write_entry(const Token& token, const float* update, float* entry) const {
    __builtin_memset(entry, 0, sizeof(float) * layout_.query);
    entry[0] = problem_.g.per_channel ? kDecayPerChannel : token.decay[0];
    copy_floats(token.key, keys_, entry + RecordLayout::kKey);
    copy_floats(update, columns_, entry + layout_.value);
    copy_floats(token.decay, keys_, entry + layout_.decay);
  }

  void run_tokens() const {
    if (work_.sequence.length == 0) {
      return;
    }
    const bool is_tree = problem_.serving.parents.present();
    const TokenStream stream(problem_, work_);
    Snapshots snapshots(problem_, work_, 0);
    Token token;
    alignas(kCacheLine) float output[DELTARULE_MAX_HEAD_DIM];
    alignas(kCacheLine) float update[DELTARULE_MAX_HEAD_DIM];
    for (int32_t position = 0; position < work_.sequence.length; ++position) {
      if (is_tree) {
        rewind_for(position);
      }
      stream.read(position, 1, &token);
      take_step({.token = &token,
                 .value = token.value,
                 .output = output,
                 .update = update,
                 .keys = keys_,
                 .columns = columns_,
                 .source = state_,
                 .target = state_});
      stream.write_output(position, output);
      if (is_tree || log_.appended > 0) {
        write_entry(token, update, entries_ + int64_t{position} * layout_.query);
      }
      snapshots.take(position + 1, [&](const StateBlock& target) { save(target); });
    }
  }

  void append_to_log() const {
    const LogView& log = problem_.serving.log;
    copy_floats(entries_, log_.appended * layout_.query, log.entry(header(), log_.kept));
    for (int32_t token = 0; token < log_.appended; ++token) {
      header()->lineage[token] = lineage_of(problem_, work_.sequence_index, token);
    }
    close_log_step(problem_, log_, work_.sequence.length, *header());
  }

  const Problem& problem_;
  LogStep log_;
  Work work_;
  int keys_;
  int columns_;
  RecordLayout layout_;
  StateBlock state_;
  float* root_;  // the state that a tree grows from
  float* entries_;
};

}  // namespace

size_t draft_scratch_floats(const Problem& problem) {
  const int64_t entries = smaller<int64_t>(problem.tokens, DELTARULE_MAX_DRAFTS);
  return 2 * state_floats(problem) + entries * log_entry_floats(problem.key_dim, problem.value_dim);
}

void run_draft_head(const Problem& problem, const DraftWork& work, float* scratch) {
  DraftRunner(problem, work, scratch).run(start_shift(problem, work.sequence_index));
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
