"""Whether a traced function gives the same result each time, judged from its graph.

State is followed through nested functions and into datasets that the function has captured. An op
is taken for harmless only if it is stateless or listed here.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dethost.util.lazy import tf

_RANDOM = re.compile(r"Rng(ReadAnd)?Skip|Stateful(?!PartitionedCall).*|NonDeterministicInts")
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
# Begins the name of a resource that belongs to a captured dataset.
_IN_DATASET = "dataset:"
# The attributes with which a dataset gives another order on each pass.
_EACH_PASS = ("reshuffle_each_iteration", "rerandomize_each_iteration")
_IGNORE_EXTERNAL_STATE = 1
_KEY_HINT = (
    "Give preprocess_fn a parameter `rng`, and use a stateless op with it, such as "
    "tf.random.stateless_uniform(shape, seed=rng)."
)


class Verdict(NamedTuple):
    """At most one of two messages. With neither, the function is pure.

    Attributes:
        problem: Why the function's results cannot be repeated.
        doubt: Why that could not be ruled out.
    """

    problem: str | None = None
    doubt: str | None = None


@dataclasses.dataclass(frozen=True)
class _Use:
    """One op, wherever it is nested.

    Attributes:
        op: The op's type, or a description of something that is no op.
        resources: The variables, tables and iterators that it takes, if they outlive a call.
        is_live: Whether the function's result depends on its value.
        is_random: Whether it draws from a generator that has state.
        is_stateful: Whether TensorFlow calls it stateful.
    """

    op: str
    resources: frozenset[str] = frozenset()
    is_live: bool = True
    is_random: bool = False
    is_stateful: bool = True

    @property
    def writes(self) -> bool:
        """Whether it changes something that outlives a call."""
        return bool(self.resources and _WRITES.fullmatch(self.op))

    @property
    def is_unknown(self) -> bool:
        """Whether it may hold state of a kind that is not followed here."""
        if not self.is_stateful or self.is_random or self.op == "Timestamp":
            return False
        return not any(ops.fullmatch(self.op) for ops in (_WRITES, _READS, _HARMLESS))


def judge(graph: Any, role: str) -> Verdict:
    """Judges the graph of a traced function, which `role` names in the messages."""
    uses = list(_uses_in(graph))
    state = _describe_state(uses)
    if state:
        problem = f"{role} uses {state}, so its result differs from run to run. {_KEY_HINT}"
        return Verdict(problem=problem)
    unknown = {use.op for use in uses if use.is_unknown}
    dataset_reads = any(name.startswith(_IN_DATASET) for use in uses for name in use.resources)
    if dataset_reads and any(use.writes for use in uses):
        unknown.add("a dataset that reads a variable, while it changes one")
    if not unknown:
        return Verdict()
    return Verdict(
        doubt=f"{role} uses {_list_ops(unknown)}, which may hold state. If its results depend on "
        "earlier calls, batches cannot be repeated."
    )


def state_is_only_assertions(graph: Any) -> bool:
    """Whether the graph has assertions, and nothing whose state a checkpoint would lose."""
    uses = list(_uses_in(graph))
    has_state = any(use.is_random or use.writes or use.op.endswith("PyFunc") for use in uses)
    return not has_state and any(use.op == "Assert" for use in uses)


def _describe_state(uses: Sequence[_Use]) -> str | None:
    """Names the ops that are sure to make results differ from call to call, if there are any."""
    random_ops = {use.op for use in uses if use.is_random}
    if random_ops:
        return f"the stateful random op {_list_ops(random_ops)}"
    written = {name for use in uses if use.writes for name in use.resources}
    reading_ops = {use.op for use in uses if use.is_live and use.resources & written}
    if reading_ops:
        writing_ops = {use.op for use in uses if use.writes}
        return (
            f"the stateful op {_list_ops(writing_ops | reading_ops)} on a variable, table or "
            "iterator that it changes, as Keras's random layers do"
        )
    if any(use.op == "Timestamp" and use.is_live for use in uses):
        return "the stateful op Timestamp"
    return None


def _list_ops(ops: Iterable[str]) -> str:
    return ", ".join(sorted(ops))


def _uses_in(graph: Any) -> Iterator[_Use]:
    resources = {}
    for outside, inside in zip(graph.external_captures, graph.internal_captures, strict=True):
        if outside.dtype == tf.resource:
            resources[inside.op.name] = frozenset([inside.op.name])
        elif outside.dtype == tf.variant:
            yield from _uses_in_dataset(graph, outside)
    definition = graph.as_graph_def()
    outputs = [tensor.name for tensor in graph.outputs]
    walker = _Walker(graph, definition.library, is_captured=False)
    yield from walker.uses(definition.node, outputs, resources)


def _uses_in_dataset(graph: Any, dataset: Any) -> Iterator[_Use]:
    try:
        with tf.init_scope():
            serialized = tf.raw_ops.DatasetToGraphV2(
                input_dataset=dataset, external_state_policy=_IGNORE_EXTERNAL_STATE
            )
        definition = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    except (tf.errors.OpError, TypeError, AttributeError):
        yield _Use("a captured value that cannot be looked into")
        return
    outputs = [node.name for node in definition.node if node.op == "_Retval"]
    # The other nodes only give the dataset's variables and tables their present values.
    live = ancestors(definition.node, outputs)
    nodes = [node for node in definition.node if node.name in live and node.op != "_Retval"]
    resources = {
        node.name: frozenset([_IN_DATASET + node.name])
        for node in nodes
        if node.op == "VarHandleOp" or node.op.startswith("MutableHashTable")
    }
    walker = _Walker(graph, definition.library, is_captured=True)
    yield from walker.uses(nodes, live, resources)


def _inputs(node: Any) -> list[str]:
    """Returns the names of the nodes whose values a node takes, without control inputs."""
    return [name.split(":")[0] for name in node.input if not name.startswith("^")]


def ancestors(nodes: Sequence[Any], outputs: Iterable[str]) -> set[str]:
    """Returns the names of the nodes that make these outputs, and of all that feed them."""
    inputs = {node.name: _inputs(node) for node in nodes}
    found: set[str] = set()
    waiting = [name.split(":")[0] for name in outputs]
    while waiting:
        name = waiting.pop()
        if name not in found:
            found.add(name)
            waiting += inputs.get(name, [])
    return found


def _union(sets: Iterable[frozenset[str]]) -> frozenset[str]:
    return frozenset[str]().union(*sets)


class _Walker:
    """Goes through the nodes of a graph, and of the functions in its `library` that they call.

    `is_captured` says that the graph is a dataset which outlives a call, so that each call makes
    a further pass over it.
    """

    def __init__(self, graph: Any, library: Any, *, is_captured: bool) -> None:
        self._graph = graph
        self._is_captured = is_captured
        self._functions = {function.signature.name: function for function in library.function}

    def uses(
        self, nodes: Sequence[Any], outputs: Iterable[str], handles: Mapping[str, frozenset[str]]
    ) -> Iterator[_Use]:
        """Yields each op. `handles` gives, by a node's name, the resources that it may refer to."""
        # An iterator's values come from its dataset, though no tensor leads from one to the other.
        iterators = [node.name for node in nodes if node.op == "MakeIterator"]
        live = ancestors(nodes, [*outputs, *iterators])
        by_name = {node.name: node for node in nodes}
        handles = dict(handles)
        for node in nodes:
            arguments = [handles[name] for name in _inputs(node) if name in handles]
            if node.op == "Identity":
                if arguments:
                    handles[node.name] = arguments[0]
                continue
            is_live = node.name in live
            functions = self._called_by(node)
            for function in functions:
                yield from self._uses_in_function(function, arguments, is_live)
            if "deterministic" in node.attr and node.attr["deterministic"].s == b"false":
                yield _Use("a dataset with deterministic=False")
            if node.op not in self._functions:
                yield _Use(
                    node.op,
                    # An op that calls functions only passes its resources on to them.
                    resources=frozenset() if functions else _union(arguments),
                    is_live=is_live,
                    is_random=self._is_random(node, by_name),
                    is_stateful=self._graph.op_def_for_type(node.op).is_stateful,
                )

    def _called_by(self, node: Any) -> list[Any]:
        names = [node.op]
        for value in node.attr.values():
            names += [function.name for function in (value.func, *value.list.func)]
        return [self._functions[name] for name in names if name in self._functions]

    def _uses_in_function(
        self, function: Any, arguments: Sequence[frozenset[str]], is_live: bool
    ) -> Iterator[_Use]:
        names = [arg.name for arg in function.signature.input_arg if arg.type == tf.resource]
        if len(names) != len(arguments):  # They cannot be matched up, so each may be any.
            arguments = [_union(arguments)] * len(names)
        outputs = function.ret.values() if is_live else ()
        return self.uses(function.node_def, outputs, dict(zip(names, arguments, strict=True)))

    def _is_random(self, node: Any, nodes: Mapping[str, Any]) -> bool:
        definition = self._graph.op_def_for_type(node.op)
        flags = {attr.name: attr.default_value.b for attr in definition.attr}
        flags |= {name: value.b for name, value in node.attr.items()}
        if "seed2" in flags:  # A seed in an attribute only starts a generator that the op keeps.
            return definition.is_stateful or not flags.get("deterministic", True)
        parameters = [parameter.name for parameter in definition.input_arg]
        if "seed2" not in parameters:
            return _RANDOM.fullmatch(node.op) is not None
        # What is left are the ops of datasets, which take two zeros for no seed.
        if self._is_captured and any(map(flags.get, _EACH_PASS)):
            return True
        inputs = _inputs(node)
        seeds = [nodes.get(inputs[parameters.index(name)]) for name in ("seed", "seed2")]
        return all(map(_is_constant_zero, seeds))


def _is_constant_zero(node: Any) -> bool:
    if node is None or node.op != "Const":
        return False
    return not tf.make_ndarray(node.attr["value"].tensor)
