"""What the ggml back end ran in its last step, and where."""

from ctypes import c_char_p, c_int, c_void_p


def op_name(ggml, node):
    return ggml._bind("op_desc", c_char_p, c_void_p)(node).decode()


def node_names(backend):
    return [name for name, _ in _nodes(backend)]


def devices_of(backend, *nodes):
    """The device that ran each node of the last step; by default, of all that compute something."""
    views = "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"
    return [at for name, at in _nodes(backend) if (name in nodes if nodes else name not in views)]


def _nodes(backend):
    plan = list(backend._plans._plans.values())[-1]
    bind = plan._ggml._bind
    for i in range(bind("graph_n_nodes", c_int, c_void_p)(plan._graph)):
        node = bind("graph_node", c_void_p, c_void_p, c_int)(plan._graph, i)
        stream = bind("backend_sched_get_tensor_backend", *[c_void_p] * 3)(plan._scheduler, node)
        yield op_name(plan._ggml, node), bind("backend_name", c_char_p, c_void_p)(stream).decode()
