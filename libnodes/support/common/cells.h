// The arithmetic of one unit of a recurrent layer, in one step.
#pragma once

#include "staging.h"

#pragma GCC visibility push(hidden)
namespace shoal {

constexpr int gates_of(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

// Gives the next hidden state. `given(g)` and `fed(g)` are the shares of the input and of the state in gate g.
// `memory` is that of an LSTM, and otherwise the hidden state.
template <Cell cell, class Given, class Fed> SHOAL_INLINE float advance(float& memory, float bias, Given given, Fed fed) {
  if constexpr (cell == Cell::lstm) {
    memory = op::sigmoid(given(2) + fed(2)) * memory + op::sigmoid(given(0) + fed(0)) * op::tanh(given(3) + fed(3));
    return op::sigmoid(given(1) + fed(1)) * op::tanh(memory);
  } else if constexpr (cell == Cell::gru) {
    const float update = op::sigmoid(given(0) + fed(0)), reset = op::sigmoid(given(1) + fed(1));
    return memory = (1 - update) * op::tanh(given(2) + reset * (fed(2) + bias)) + update * memory;
  } else {
    return memory = cell == Cell::relu ? op::relu(given(0) + fed(0)) : op::tanh(given(0) + fed(0));
  }
}

// Calls `use` with the kind of cell as a constant.
template <class Use> void with_cell(Cell cell, Use use) {
  switch (cell) {
    case Cell::tanh: return use(std::integral_constant<Cell, Cell::tanh>());
    case Cell::relu: return use(std::integral_constant<Cell, Cell::relu>());
    case Cell::gru: return use(std::integral_constant<Cell, Cell::gru>());
    case Cell::lstm: return use(std::integral_constant<Cell, Cell::lstm>());
  }
}

}  // namespace shoal
#pragma GCC visibility pop
