"""Gives the model's Python a value that it reads from a tensor: by a guard, by a guess, or at a gap."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch

from snugfit.internal.operators import substitute
from snugfit_fx_tracing._record.guesses import READS_VALUES
from snugfit_fx_tracing._record.questions import foregone, question_about


def answer(recorder: Any, function: Any, args: Sequence[Any], kind: str | None) -> Any:
    """`function(*args)`, which reads the values of tensors: as an "item", a "bool" or a "list" of one."""
    recorder.answers.append(found := _found(recorder, function, args, kind))
    return deepcopy(found) if isinstance(found, list) else found


def _found(recorder: Any, function: Any, args: Sequence[Any], kind: str | None) -> Any:
    guesses, earlier = recorder.guesses, recorder.guesses and recorder.guesses.next_answer()
    with recorder.outside():
        nodes = substitute(tuple(args), torch.Tensor, recorder.node_of)
        if (value := foregone(nodes)) is not None:
            return function(value)
        if (question := question_about(function, nodes)) and question.can_ask(
            recorder.inputs, recorder.values
        ):
            found = question.ask(recorder.values)
            if guesses and (guess := guesses.instead_of_guard(args[0], earlier, found)) is not None:
                return guess
            recorder.guards.append((question, found))
            return found
        if guesses and kind and (guess := guesses.reading(args[0], kind, earlier)) is not None:
            return guess
    recorder.depends_on_data |= kind is not None
    return recorder.interrupt(READS_VALUES, function, args, {})
