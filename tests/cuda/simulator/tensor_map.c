// TMA: tiled tensor maps, and copies of their boxes from global to shared memory. A map is a kernel parameter,
// or is in global memory.
#include "tests/cuda/simulator/async.h"
#include "tests/cuda/simulator/counters.h"
#include "tests/cuda/simulator/driver.h"

#include <string.h>

enum { MAX_TENSOR_RANK = 5, MAX_BOX_EXTENT = 256, MAP_ALIGNMENT = 64, BOX_ALIGNMENT = 128, MAP_SIGNATURE = 0x544D4150 };

// Axis 0 is the contiguous one.
typedef struct TensorMap {
    uint64_t address, extents[MAX_TENSOR_RANK], byte_strides[MAX_TENSOR_RANK];
    uint32_t signature;
    uint16_t box[MAX_TENSOR_RANK], rank, swizzle_width;
} TensorMap;
_Static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap), "a TensorMap is stored in a CUtensorMap");

static int get_element_bytes(CUtensorMapDataType type) {
    switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return 4;
    default: return 0;
    }
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *tensorMap, CUtensorMapDataType tensorDataType, cuuint32_t tensorRank,
                                void *globalAddress, const cuuint64_t *globalDim, const cuuint64_t *globalStrides,
                                const cuuint32_t *boxDim, const cuuint32_t *elementStrides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2Promotion, CUtensorMapFloatOOBfill oobFill) {
    (void)l2Promotion;
    int element_bytes = get_element_bytes(tensorDataType);
    if (!element_bytes || interleave || oobFill || swizzle > CU_TENSOR_MAP_SWIZZLE_128B)
        return CUDA_ERROR_NOT_SUPPORTED;
    TensorMap map = {(uintptr_t)globalAddress, .signature = MAP_SIGNATURE, .rank = (uint16_t)tensorRank,
                     .swizzle_width = (uint16_t)(CHUNK_BYTES << swizzle)};
    if ((uintptr_t)tensorMap % MAP_ALIGNMENT || map.address % CHUNK_BYTES || tensorRank - 1 >= MAX_TENSOR_RANK)
        return CUDA_ERROR_INVALID_VALUE;
    for (unsigned d = 0; d < tensorRank; d++) {
        map.extents[d] = globalDim[d];
        map.byte_strides[d] = d ? globalStrides[d - 1] : (uint64_t)element_bytes;
        map.box[d] = (uint16_t)boxDim[d];
        if (globalDim[d] - 1 > UINT32_MAX || boxDim[d] - 1 >= MAX_BOX_EXTENT ||
            (d && (map.byte_strides[d] % CHUNK_BYTES || map.byte_strides[d] >> 40)))
            return CUDA_ERROR_INVALID_VALUE;
        if (elementStrides[d] != 1)
            return CUDA_ERROR_NOT_SUPPORTED;
    }
    int row_bytes = map.box[0] * element_bytes;
    if (row_bytes % CHUNK_BYTES || (swizzle && row_bytes > map.swizzle_width))
        return CUDA_ERROR_INVALID_VALUE;
    if (swizzle && row_bytes < map.swizzle_width)
        return CUDA_ERROR_NOT_SUPPORTED;
    memcpy(memset(tensorMap, 0, sizeof *tensorMap), &map, sizeof map);
    return CUDA_SUCCESS;
}

// Copies element `index` of the box at `origin`, or zeros if it is outside the tensor.
static void copy_element(Machine *machine, const Thread *thread, const TensorMap *map, const Operand *origin,
                         uint32_t index, void *destination) {
    uint64_t address = map->address, element_bytes = map->byte_strides[0];
    for (int d = 0; d < map->rank; index /= map->box[d++]) {
        int64_t position = (int64_t)(int32_t)value_of(thread, origin[d]) + index % map->box[d];
        if (position < 0 || (uint64_t)position >= map->extents[d]) {
            memset(destination, 0, element_bytes);
            return;
        }
        address += position * map->byte_strides[d];
    }
    if (!device_can_reach(machine->kernel->module->context, address, element_bytes))
        fault(machine, thread, "an address is outside the device's memory");
    if (machine->counters && address % SECTOR_BYTES == 0)
        count_bulk_access(machine->counters, address, SECTOR_BYTES);
    memcpy(destination, (const void *)address, element_bytes); // NOLINT(performance-no-int-to-ptr)
}

static const void *find_tensor_map(Machine *machine, const Thread *thread, uint64_t address) {
    const Function *kernel = machine->kernel;
    for (int i = 0; i < kernel->parameter_count; i++)
        if (address == thread->now.registers[REGISTER_FRAME] + kernel->parameters[i].offset &&
            kernel->parameters[i].bytes == sizeof(CUtensorMap))
            return (const void *)address; // NOLINT(performance-no-int-to-ptr)
    return reach(machine, thread, &(Instruction){.opcode = OP_async, .modifiers = WITH(global)}, address, MAP_ALIGNMENT,
                 false);
}

// cp.async.bulk.tensor.Nd.shared::cluster.global.mbarrier::complete_tx::bytes [box], [map, {origin}], [mbarrier]
void issue_tensor_copy(Machine *machine, Thread *thread, const Instruction *inst) {
    AsyncState *state = machine->async;
    const Operand *origin = inst->operands + 2;
    TensorMap map;
    memcpy(&map, find_tensor_map(machine, thread, value_of(thread, inst->operands[1])), sizeof map);
    if (map.signature != MAP_SIGNATURE || map.rank != inst->operand_count - 3)
        fault(machine, thread, "a TMA copy has no tensor map of its rank");
    uint32_t box = (uint32_t)value_of(thread, inst->operands[0]), element_bytes = (uint32_t)map.byte_strides[0];
    if (box % BOX_ALIGNMENT || value_of(thread, origin[0]) * element_bytes % CHUNK_BYTES)
        fault(machine, thread, "an address is misaligned");
    Mbarrier *mbarrier = find_mbarrier(machine, thread, (uint32_t)value_of(thread, origin[map.rank]));
    check_async_proxy_read(machine, thread, mbarrier->address, sizeof(uint64_t));

    uint32_t box_bytes = element_bytes;
    for (int d = 0; d < map.rank; d++)
        box_bytes *= map.box[d];
    for (uint32_t offset = 0; offset < box_bytes; offset += element_bytes) {
        uint32_t address = swizzle_address(box + offset, map.swizzle_width);
        if (offset % CHUNK_BYTES == 0) {
            check_async_proxy_write(machine, thread, address);
            state->chunks[address / CHUNK_BYTES].tma_phase = mbarrier->completed_phases + 1;
            state->chunks[address / CHUNK_BYTES].tma_mbarrier = (int)(mbarrier - state->mbarriers);
        }
        copy_element(machine, thread, &map, origin, offset / element_bytes, machine->shared + address);
    }
    complete_mbarrier_bytes(mbarrier, (int)box_bytes);
}
