// Fuses a stage that combines partial results into the kernel that reads the total, which saves a launch. The stage
// exists only once its producer has been scheduled, so fuse_kernels() can't do this.
#include "passes/analysis/kernel_class.h"
#include "passes/fusion/merge.h"
#include "passes/schedule/schedule.h"

enum { MAX_KERNEL_DISTANCE = 8, MAX_READER_STAGES = 32 }; // bound the partial results' lifetime, and compile time

// Returns the kernel of all the readers of `total`, or NULL.
static Kernel *find_sole_reader(const Tensor *total) {
    if (total->escapes || total->storage || !total->readers.count)
        return NULL;
    Kernel *kernel = total->readers.items[0]->kernel;
    FOR_EACH (reader, total->readers)
        if (reader->kernel != kernel || reader->kind == STAGE_LOOP)
            return NULL;
    return kernel;
}

// Returns the edge from `writer` to one of the readers.
static FusionEdge set_writer(Tensor *total, Stage *writer) {
    FusionEdge edge = {0};
    FOR_EACH (reader, total->readers) {
        for (Dependence *dependence = reader->dependences.items; dependence <= &LAST(reader->dependences);
             dependence++) {
            if (dependence->kind == DEPENDS_ON_VALUE && dependence->source == total->writer) {
                dependence->source = writer;
                edge = (FusionEdge){writer, reader, total, writer->store, dependence->load->index};
            }
        }
    }
    total->writer = writer;
    return edge;
}

static bool try_to_merge(Program *program, Kernel *combiner, Kernel *reader, const FusionEdge *edge) {
    Kernel merged = {0};
    AxisPairing pairing = pair_axes(combiner, reader, edge, false);
    if (!merge_kernels(program->compiler, combiner, reader, &pairing, &merged))
        return false;
    estimate_kernel(program, &merged);
    if (merged.cycles > combiner->cycles + reader->cycles || !kernel_owns_tensor(&merged, edge->tensor))
        return false;
    merged.id = reader->id;
    merged.fusion_failures = reader->fusion_failures;
    *reader = merged;
    edge->first->kernel = reader;
    return true;
}

bool fuse_combine(Program *program, Kernel *combiner, int producer_id) {
    Stage *combine = combiner->stages.items[0].stage, *producer = combine->output->writer;
    Kernel *reader = find_sole_reader(combine->output);
    if (program->parent || !reader || reader->representative || reader->id - producer_id > MAX_KERNEL_DISTANCE ||
        reader->stages.count > MAX_READER_STAGES || !is_enabled(program->compiler, "fuse-combines"))
        return false;
    combine->id = producer->id;
    FusionEdge edge = set_writer(combine->output, combine);
    if (!try_to_merge(program, combiner, reader, &edge)) {
        set_writer(combine->output, producer);
        return false;
    }
    producer->output = tensor_clone(program, combine->output);
    producer->output->writer = producer;
    return true;
}
