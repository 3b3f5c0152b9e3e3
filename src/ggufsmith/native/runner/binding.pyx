# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""The typed boundary of program.h. It trusts its caller, as the C behind it does."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int32_t, uint8_t


cdef extern from "pool.h" nogil:
    struct pool
    pool *pool_create(int threads)
    void pool_destroy(pool *)


cdef extern from "program.h" nogil:
    const char *OPCODE_NAMES
    enum: VISIT_BYTES

    struct place:
        int buffer
        size_t offset, row_bytes

    struct matrix:
        const uint8_t *data
        int type, width
        bint packed
        const float *bias
        place x
        size_t stride

    struct instruction:
        int opcode, width, function
        place out, x, y, z
        matrix matrices[2]
        const float *weight
        const float *bias
        bint gated, centered, interleaved, normalized, bidirectional
        int first, group, pairs, type, cache, kv_heads, head_width, taps, window, chosen
        size_t state
        float epsilon, factor, cap

    struct stage:
        const instruction *instructions
        int count
        bint selected

    struct cache:
        pass

    struct run:
        int first, start, count
        const cache *caches
        float *states

    struct batch:
        int tokens, run_count, output_count
        const run *runs
        const int32_t *outputs
        uint8_t **buffers

    struct kernels:
        const char *name
        int panel
        size_t (*prepared_row_bytes)(int type, int width) noexcept nogil
        size_t (*packed_row_bytes)(int type, int width) noexcept nogil
        void (*pack)(int type, int width, int rows, const uint8_t *, uint8_t *) noexcept nogil

    void find_output_runs(batch *, run *room)
    const kernels *usable_kernels(int index)
    int run_stages(const kernels *, pool *, const stage *, int, const batch *)


cdef void *address(array) except? NULL:
    """Valid for as long as the array lives."""
    cdef Py_buffer view
    if array is None:
        return NULL
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef void *start = view.buf
    PyBuffer_Release(&view)
    return start


cdef void *zeroed(size_t count, size_t size) except NULL:
    cdef void *memory = PyMem_Calloc(count, size)
    if memory == NULL:
        raise MemoryError
    return memory


cdef place placed(slot) except *:
    return place(0, 0, 0) if slot is None else place(slot.buffer, slot.offset, slot.row_bytes)


cdef void translate(source, instruction *op) except *:
    op.opcode = OPCODE_NAMES.decode().split().index(source.opcode)
    op.width, op.function = source.width, source.function
    op.out, op.x, op.y = placed(source.out), placed(source.x), placed(source.y)
    op.z, op.taps, op.state = placed(source.z), source.taps, source.state
    op.weight, op.bias = <float *>address(source.weight), <float *>address(source.bias)
    op.gated, op.centered, op.interleaved = source.gated, source.centered, source.interleaved
    op.first, op.group, op.pairs, op.type = source.first, source.group, source.pairs, source.type
    op.cache, op.kv_heads, op.head_width = source.cache, source.kv_heads, source.head_width
    op.window, op.epsilon = source.window, source.epsilon
    op.factor, op.cap = source.factor, source.cap
    op.chosen, op.normalized = source.chosen, source.normalized
    op.bidirectional = source.bidirectional
    cdef matrix *target = op.matrices
    for product in source.products:
        target.data = <uint8_t *>address(product.matrix.data)
        target.type, target.width = product.matrix.type.id, product.matrix.width
        target.packed, target.stride = product.matrix.packed, product.matrix.stride
        target.bias, target.x = <float *>address(product.bias), placed(product.x)
        target += 1


cdef class Kernels:
    cdef const kernels *table

    def __init__(self):
        raise TypeError("take one from usable()")

    @property
    def name(self):
        return self.table.name.decode()

    @property
    def panel(self):
        return self.table.panel

    def prepared_row_bytes(self, int type_id, int width):
        return self.table.prepared_row_bytes(type_id, width)

    def packed_row_bytes(self, int type_id, int width):
        return self.table.packed_row_bytes(type_id, width)

    def pack(self, int type_id, int width, const uint8_t[:, ::1] stored, uint8_t[:, ::1] out):
        panels = (stored.shape[0] + self.table.panel - 1) // self.table.panel
        if (
            out.shape[1] != self.packed_row_bytes(type_id, width)
            or out.shape[0] < panels * self.table.panel
        ):
            raise ValueError("there is no room for these rows in whole panels")
        with nogil:
            self.table.pack(type_id, width, stored.shape[0], &stored[0, 0], &out[0, 0])


def routing_row_bytes(int chosen):
    return chosen * VISIT_BYTES


def usable():
    cdef Kernels each
    found = []
    while usable_kernels(len(found)):
        each = Kernels.__new__(Kernels)
        each.table = usable_kernels(len(found))
        found.append(each)
    return found


cdef class Program:
    cdef const kernels *table
    cdef pool *pool
    cdef instruction *instructions
    cdef stage *stages
    cdef int stage_count
    cdef object source  # owns the weights that the instructions point to

    def __cinit__(self, Kernels kernels, stages, int threads):
        self.table, self.source, self.stage_count = kernels.table, stages, len(stages)
        self.pool = pool_create(threads)
        if self.pool == NULL:
            raise MemoryError
        self.stages = <stage *>zeroed(len(stages), sizeof(stage))
        count = sum([len(each.instructions) for each in stages])
        self.instructions = <instruction *>zeroed(count, sizeof(instruction))
        cdef instruction *op = self.instructions
        for i, each in enumerate(stages):
            self.stages[i] = stage(op, len(each.instructions), each.selected)
            for source in each.instructions:
                translate(source, op)
                op += 1

    def __dealloc__(self):
        if self.pool:
            pool_destroy(self.pool)
        PyMem_Free(self.stages)
        PyMem_Free(self.instructions)

    def step(self, runs, outputs, buffers):
        cdef batch work = batch(0, len(runs), len(outputs), NULL, <int32_t *>address(outputs), NULL)
        cdef run *spans = NULL
        cdef int done = 0, more
        try:
            work.runs = spans = <run *>zeroed(len(runs) + len(outputs), sizeof(run))
            for i, (start, count, caches, states) in enumerate(runs):
                spans[i] = run(
                    work.tokens, start, count, <cache *>address(caches), <float *>address(states)
                )
                work.tokens += count
            find_output_runs(&work, spans + work.run_count)
            work.buffers = <uint8_t **>zeroed(len(buffers), sizeof(void *))
            for i, buffer in enumerate(buffers):
                (<void **>work.buffers)[i] = address(buffer)
            while done < self.stage_count:
                with nogil:
                    more = run_stages(
                        self.table, self.pool, self.stages + done, self.stage_count - done, &work
                    )
                if not more:
                    raise MemoryError
                done += more
                PyErr_CheckSignals()
        finally:
            PyMem_Free(spans)
            PyMem_Free(<void *>work.buffers)
