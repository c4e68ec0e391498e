"""Whether a traced function gives the same result each time, judged from its graph.

State is followed through nested functions and into datasets that the function has captured. An op
is taken for harmless only if it is stateless or listed here.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dethost.util.lazy import tf

_DRAWS = re.compile(r"Rng(ReadAnd)?Skip|Stateful(?!PartitionedCall).*|NonDeterministicInts")
_WRITES = re.compile(
    r"Assign.*VariableOp|Resource(Scatter|Apply|SparseApply|StridedSliceAssign|CountUpTo).*"
    r"|LookupTable(Insert|Remove)V2|IteratorGetNext.*|MakeIterator|Queue(En|De)queue.*"
)
_READS = re.compile(
    r"ReadVariableOp|ResourceGather(Nd)?|VariableShape|VarIsInitializedOp"
    r"|LookupTable(Find|Size|Export)V2"
)
# TensorFlow calls these stateful, but they keep nothing between calls. Nobody can see into Python.
_HARMLESS = re.compile(
    r"Assert|CheckNumerics(V2)?|Print(V2)?|(Eager)?PyFunc|If|Case|While|StatefulPartitionedCall"
    r"|Empty|DeepCopy|DisableCopyOnRead|StatelessRandomGetAlg|VarHandleOp|HashTableV2"
    r"|LookupTableImportV2|InitializeTable(FromTextFile)?V2"
    r"|AnonymousIteratorV3|IteratorV2|Dummy(MemoryCache|SeedGenerator)|DatasetToSingleElement"
    r"|(Cache|Generator|GlobalShuffle|GroupByReducer|List|Random|Range|Reduce|Shuffle|Tensor"
    r"|TensorSlice)Dataset(V\d)?"
)
_IN_DATASET = "dataset:"
_EACH_PASS = ("reshuffle_each_iteration", "rerandomize_each_iteration")
_USE_THE_KEY = (
    "Give preprocess_fn a parameter `rng`, and use a stateless op with it, such as "
    "tf.random.stateless_uniform(shape, seed=rng)."
)


class Verdict(NamedTuple):
    """Why results cannot be repeated, and why that could not be ruled out. Both are messages."""

    problem: str | None
    doubt: str | None


class _Use(NamedTuple):
    """One op, wherever it is nested.

    Attributes:
        resources: The variables, tables and iterators that it takes, if they outlive a call.
        is_live: Whether the function's result depends on its value.
    """

    op: str
    resources: frozenset[str]
    is_live: bool
    is_random: bool
    is_stateful: bool


def judge(graph: Any, role: str) -> Verdict:
    """Judges the graph of a function that has been traced."""
    uses = list(_uses_in(graph))
    written = {name for use in uses if _WRITES.fullmatch(use.op) for name in use.resources}
    touched = {use.op for use in uses if use.is_live and use.resources & written}
    problem = doubt = None
    if random := {use.op for use in uses if use.is_random}:
        problem = f"the stateful random op {_listed(random)}"
    elif touched:
        writes = {use.op for use in uses if use.resources and _WRITES.fullmatch(use.op)}
        problem = (
            f"the stateful op {_listed(writes | touched)} on a variable, table or iterator that it "
            "changes, as Keras's random layers do"
        )
    elif any(use.op == "Timestamp" and use.is_live for use in uses):
        problem = "the stateful op Timestamp"
    unknown = {use.op for use in uses if use.is_stateful and not _is_known(use)}
    if written and any(name.startswith(_IN_DATASET) for use in uses for name in use.resources):
        unknown.add("a dataset that reads a variable, while it changes one")
    if unknown and not problem:
        doubt = (
            f"{role} uses {_listed(unknown)}, which may hold state. If its results depend on "
            "earlier calls, batches cannot be repeated."
        )
    if problem:
        problem = f"{role} uses {problem}, so its result differs from run to run. {_USE_THE_KEY}"
    return Verdict(problem, doubt)


def state_is_only_assertions(graph: Any) -> bool:
    uses = list(_uses_in(graph))
    return any(use.op == "Assert" for use in uses) and not any(
        use.is_random or use.op.endswith("PyFunc") or (use.resources and _WRITES.fullmatch(use.op))
        for use in uses
    )


def _listed(ops: Iterable[str]) -> str:
    return ", ".join(sorted(ops))


def _is_known(use: _Use) -> bool:
    is_listed = any(kind.fullmatch(use.op) for kind in (_WRITES, _READS, _HARMLESS))
    return is_listed or use.is_random or use.op == "Timestamp"


def _uses_in(graph: Any) -> Iterator[_Use]:
    resources = {}
    for outside, inside in zip(graph.external_captures, graph.internal_captures, strict=True):
        if outside.dtype == tf.resource:
            resources[inside.op.name] = frozenset([inside.op.name])
        elif outside.dtype == tf.variant:
            yield from _uses_in_dataset(graph, outside)
    definition = graph.as_graph_def()
    walk = _Walk(graph, definition.library)
    yield from walk.uses(definition.node, [tensor.name for tensor in graph.outputs], resources)


def _uses_in_dataset(graph: Any, dataset: Any) -> Iterator[_Use]:
    ignore_state = 1
    try:
        with tf.init_scope():
            serialized = tf.raw_ops.DatasetToGraphV2(
                input_dataset=dataset, external_state_policy=ignore_state
            )
        definition = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    except (tf.errors.OpError, TypeError, AttributeError):
        yield _Use("a captured value that cannot be looked into", frozenset(), True, False, True)
        return
    outputs = [node.name for node in definition.node if node.op == "_Retval"]
    # The other nodes only give the dataset's variables and tables their present values.
    live = _ancestors(definition.node, outputs)
    nodes = [node for node in definition.node if node.name in live and node.op != "_Retval"]
    resources = {
        node.name: frozenset([_IN_DATASET + node.name])
        for node in nodes
        if node.op == "VarHandleOp" or node.op.startswith("MutableHashTable")
    }
    yield from _Walk(graph, definition.library, is_kept=True).uses(nodes, live, resources)


def _inputs(node: Any) -> list[str]:
    return [name.split(":")[0] for name in node.input if not name.startswith("^")]


def _ancestors(nodes: Sequence[Any], outputs: Iterable[str]) -> set[str]:
    inputs = {node.name: _inputs(node) for node in nodes}
    found: set[str] = set()
    waiting = [name.split(":")[0] for name in outputs]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += inputs.get(name, [])
    return found


class _Walk:
    """Goes through a graph and the functions that it calls."""

    def __init__(self, graph: Any, library: Any, *, is_kept: bool = False) -> None:
        """`is_kept` says that the datasets outlive a call, so that each pass is another."""
        self._graph, self._is_kept = graph, is_kept
        self._functions = {function.signature.name: function for function in library.function}

    def uses(
        self, nodes: Sequence[Any], outputs: Iterable[str], known: Mapping[str, frozenset[str]]
    ) -> Iterator[_Use]:
        # An iterator's values come from its dataset, though no tensor leads from one to the other.
        live = _ancestors(nodes, [*outputs, *(n.name for n in nodes if n.op == "MakeIterator")])
        by_name, resources = {node.name: node for node in nodes}, dict(known)
        for node in nodes:
            taken = [resources[name] for name in _inputs(node) if name in resources]
            if node.op == "Identity" and taken:
                resources[node.name] = taken[0]
            for function in (functions := self._called_by(node)):
                yield from self._inside(function, taken, node.name in live)
            if "deterministic" in node.attr and node.attr["deterministic"].s == b"false":
                yield _Use("a dataset with deterministic=False", frozenset(), True, False, True)
            if node.op != "Identity" and node.op not in self._functions:
                own = frozenset[str]().union(*([] if functions else taken))
                is_stateful = self._graph.op_def_for_type(node.op).is_stateful
                yield _Use(
                    node.op, own, node.name in live, self._is_random(node, by_name), is_stateful
                )

    def _called_by(self, node: Any) -> list[Any]:
        names = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        return [self._functions[name] for name in (node.op, *names) if name in self._functions]

    def _inside(
        self, function: Any, taken: Sequence[frozenset[str]], is_live: bool
    ) -> Iterator[_Use]:
        arguments = function.signature.input_arg
        names = [argument.name for argument in arguments if argument.type == tf.resource]
        if len(names) != len(taken):  # Which is which cannot be told, so each may be any.
            taken = [frozenset[str]().union(*taken)] * len(names)
        outputs = function.ret.values() if is_live else ()
        return self.uses(function.node_def, outputs, dict(zip(names, taken, strict=True)))

    def _is_random(self, node: Any, nodes: Mapping[str, Any]) -> bool:
        definition = self._graph.op_def_for_type(node.op)
        flags = {attr.name: attr.default_value.b for attr in definition.attr}
        flags |= {name: value.b for name, value in node.attr.items()}
        if "seed2" in flags:  # Such a seed only starts a generator that the op keeps.
            return definition.is_stateful or not flags.get("deterministic", True)
        arguments = [argument.name for argument in definition.input_arg]
        if "seed2" not in arguments:
            return _DRAWS.fullmatch(node.op) is not None
        if self._is_kept and any(map(flags.get, _EACH_PASS)):
            return True
        # A dataset's op takes two zeros for no seed.
        seeds = [nodes.get(_inputs(node)[arguments.index(name)]) for name in ("seed", "seed2")]
        return all(
            seed is not None
            and seed.op == "Const"
            and not tf.make_ndarray(seed.attr["value"].tensor)
            for seed in seeds
        )
