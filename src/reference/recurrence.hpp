// One head's recurrence in float64. Every variant is GDN-2 with some gates repeated over channels.
#pragma once

#include <array>
#include <span>

#include "core/problem.hpp"

namespace deltarule::detail::reference {

using Row = std::array<double, DELTARULE_MAX_HEAD_DIM>;
using State = std::span<double>;  // [K, V], dense

// A token's operands, after the norm and the activations.
struct Token {
  Row q, k, log_decay, erase;  // K of each
  Row v, write;                // V of each
};

struct Place {
  int64_t batch = 0;
  int64_t row = 0;
  int32_t head = 0;  // a value head
};

double sigmoid(double x);
double parameter(const ParameterView& view, int32_t head, int32_t channel);  // 0 if absent
double uncapped_gate(const Problem& problem, double g, int32_t value_head, int32_t channel);

// `count` channels of a tensor. A scalar gate is repeated, and an absent one reads as `absent`.
void read_row(const TokenView& view, Place place, int32_t count, double absent, Row& row);
void write_row(const TokenView& view, Place place, int32_t count, const Row& row);
void normalize(Row& row, int32_t count);
Token read_token(const Problem& problem, Place place);

void read_state(const Problem& problem, const StateView& view, int64_t offset, State state);
void write_state(const Problem& problem, const StateView& view, int64_t offset, State state);

// Advances the state by one token, and returns that token's output.
Row advance(const Problem& problem, const Token& token, State state);

}  // namespace deltarule::detail::reference
