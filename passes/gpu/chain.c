// Finds a kernel's chain of contractions, and makes its nests the children of the first. See chain.h.
#include "passes/gpu/chain.h"

#include <string.h>

enum {
    MAX_COLUMN_BLOCK = 64, // 32 registers for each producer
    MIN_COLUMN_BLOCK = 16, // one instruction's K
    MIN_FEATURE_BLOCK = 32,
    MAX_CHAIN_STAGES = 3,
    MAX_CHAIN_REGISTERS = 160, // of accumulators; estimate, within a thread's 255
};

typedef struct ChainMatcher {
    Program *program;
    Kernel *kernel;
    NestList nests;      // the kernel's, from the first producer on
    ChainNest **members; // by index in `nests`; NULL for a nest outside the chain
    MmaChain *chain;
    Map demanded_roles; // from a scratch tensor that a member reads by row and column to its Roles
} ChainMatcher;

int find_role_axis(const Roles *roles, int role) {
    for (int axis = 0; axis < MAX_RANK; axis++)
        if (roles->of_axis[axis] == role)
            return axis;
    return NO_AXIS;
}

static bool has_role(const Roles *roles, int role) {
    return find_role_axis(roles, role) != NO_AXIS;
}

ChainTensor *find_chain_tensor(const MmaChain *chain, const Expr *load) {
    return load->kind == EXPR_LOAD ? MAP_GET(&chain->tensors, load->tensor) : NULL;
}

ChainExpr resolve_chain_loads(const MmaChain *chain, ChainExpr value) {
    const ChainTensor *tensor = find_chain_tensor(chain, value.expr);
    if (!tensor || tensor->statement->kind != STAGE_MAP)
        return value;
    return resolve_chain_loads(chain, (ChainExpr){tensor->writer, tensor->statement->value});
}

// ---- Roles

static Roles create_empty_roles(void) {
    Roles roles;
    memset(&roles, NO_AXIS, sizeof roles);
    return roles;
}

// Whether each index of the access is a separate axis of `domain`, and covers the tensor's axis.
static bool is_permutation(const Tensor *tensor, const Size *index, const Shape *domain) {
    Axes used = 0;
    FOR_EACH_BIT (d, shape_axes(&tensor->shape)) {
        int axis = index_get_axis(index[d]);
        if (axis == NO_AXIS || used & AXIS(axis) || domain->sizes[axis] != tensor->shape.sizes[d])
            return false;
        used |= AXIS(axis);
    }
    return true;
}

static Roles get_tensor_roles(const Tensor *tensor, const Size *index, const Roles *nest_roles) {
    Roles roles = create_empty_roles();
    FOR_EACH_BIT (d, shape_axes(&tensor->shape))
        roles.of_axis[d] = nest_roles->of_axis[index_get_axis(index[d])];
    return roles;
}

// Gives the axes of `nest` the roles of the tensor's axes that they index. Returns false on a conflict.
static bool unify_roles(const Nest *nest, Roles *roles, const Tensor *tensor, const Size *index,
                        const Roles *tensor_roles) {
    if (!is_permutation(tensor, index, &nest->domain))
        return false;
    FOR_EACH_BIT (d, shape_axes(&tensor->shape)) {
        int axis = index_get_axis(index[d]), role = tensor_roles->of_axis[d];
        if (roles->of_axis[axis] != role && (roles->of_axis[axis] != NO_AXIS || has_role(roles, role)))
            return false;
        roles->of_axis[axis] = (int8_t)role;
    }
    return true;
}

// Derives the roles from the chain's tensors that `nest` reads, or that it must write.
static bool infer_roles(const ChainMatcher *matcher, const Nest *nest, Roles *roles) {
    *roles = create_empty_roles();
    FOR_EACH (load, nest->exprs) {
        const ChainTensor *tensor = find_chain_tensor(matcher->chain, load);
        if (tensor && (load->guard || !unify_roles(nest, roles, load->tensor, load->index, &tensor->roles)))
            return false;
    }
    FOR_EACH (statement, nest->statements) {
        const Roles *demanded = MAP_GET(&matcher->demanded_roles, statement.target);
        if (demanded && !unify_roles(nest, roles, statement.target, statement.store, demanded))
            return false;
    }
    return has_role(roles, matcher->chain->row);
}

// ---- Products

static bool reads_chain_tensor(const MmaChain *chain, const Expr *root) {
    ExprList exprs = expr_flatten(root->pool, &root, 1);
    FOR_EACH (expr, exprs)
        if (find_chain_tensor(chain, expr))
            return true;
    return false;
}

// Returns the power of two that holds the extent of `axes`, or 0 if that may exceed MAX_CHAIN_WIDTH.
static int get_padded_width(const Nest *nest, Axes axes, int min_width) {
    int64_t width = size_interval(shape_elements_along(nest->domain.sizes[0]->pool, &nest->domain, axes)).max;
    return width > MAX_CHAIN_WIDTH ? 0 : (int)MAX(ceil_power_of_two((double)width), min_width);
}

// Makes the operand that varies along `m_axis` the left one. Returns false if the other does too.
static bool orient_contraction(Contraction *contraction, int m_axis, int n_axis) {
    if (contraction->right->axes & AXIS(m_axis)) {
        const Expr *right = contraction->right;
        contraction->right = contraction->left;
        contraction->left = right;
    }
    contraction->m_axes = AXIS(m_axis);
    contraction->n_axes = AXIS(n_axis);
    return !(contraction->right->axes & AXIS(m_axis)) && !(contraction->left->axes & AXIS(n_axis));
}

static bool match_producer(const ChainMatcher *matcher, const ChainNest *owner, ChainProduct *product) {
    const MmaChain *chain = matcher->chain;
    MmaTile *mma = &product->mma;
    *product = (ChainProduct){.owner = owner};
    if (!match_nest_mma(matcher->kernel, owner->nest, mma) || !has_role(&owner->roles, chain->column))
        return false;
    Contraction *contraction = &mma->contraction;
    mma->block_k = get_padded_width(owner->nest, contraction->k_axes, 16);
    return uses_tensor_cores(mma) && contraction->left->dtype == contraction->right->dtype && mma->block_k &&
           orient_contraction(contraction, find_role_axis(&owner->roles, chain->row),
                              find_role_axis(&owner->roles, chain->column));
}

static bool match_consumer(const MmaChain *chain, const ChainNest *owner, ChainProduct *product) {
    const Nest *nest = owner->nest;
    Contraction contraction = nest->contraction;
    int feature_axis = find_role_axis(&owner->roles, ROLE_FEATURE);
    if (!orient_contraction(&contraction, find_role_axis(&owner->roles, chain->row), feature_axis))
        return false;
    contraction.right = strip_widening(contraction.right);
    ChainExpr fragment = resolve_chain_loads(chain, (ChainExpr){owner, strip_widening(contraction.left)});
    fragment.expr = strip_widening(fragment.expr);
    int block_n = get_padded_width(nest, AXIS(feature_axis), MIN_FEATURE_BLOCK);
    *product = (ChainProduct){owner, {contraction, contraction.right->dtype, .block_n = block_n}, fragment, -1};
    return block_n && uses_tensor_cores(&product->mma) && fragment.expr->dtype == product->mma.dtype &&
           !reads_chain_tensor(chain, contraction.right);
}

// ---- Membership

static Axes get_axes_without_role(const ChainNest *member) {
    Axes axes = 0;
    FOR_EACH_BIT (p, shape_axes(&member->nest->domain))
        axes |= member->roles.of_axis[p] == NO_AXIS ? AXIS(p) : 0;
    return axes;
}

// The member must cover the first producer's tile, and skip nothing but columns.
static bool has_matching_tile(const ChainMatcher *matcher, const ChainNest *member) {
    const Nest *nest = member->nest, *head = matcher->nests.items[0];
    for (int k = 0; k < matcher->kernel->axis_count; k++)
        if (nest->tiling.axis[k] == NO_AXIS || member->roles.of_axis[nest->tiling.axis[k]] != head->tiling.axis[k] ||
            !halo_is_empty(nest->tiling.halo[k]))
            return false;
    FOR_EACH (bound, nest->loop_bounds)
        if (member->roles.of_axis[bound.axis] != matcher->chain->column)
            return false;
    FOR_EACH_BIT (role, shape_axes(&head->domain) & ~head->reduction_axes & ~AXIS(matcher->chain->column))
        if (!has_role(&member->roles, (int)role))
            return false;
    return true;
}

static bool has_supported_statements(const ChainNest *member) {
    FOR_EACH (statement, member->nest->statements)
        if (kind_is_sequential(statement.kind) || statement.accumulates ||
            (statement.kind == STAGE_REDUCE && statement.target->dtype != DTYPE_F32) ||
            !is_permutation(statement.target, statement.store, &member->nest->domain))
            return false;
    return true;
}

// Adds the product of `member` to the chain, if it has one. Returns false if it is of no supported kind.
static bool classify_member(ChainMatcher *matcher, ChainNest *member) {
    MmaChain *chain = matcher->chain;
    const Nest *nest = member->nest;
    Axes free_axes = get_axes_without_role(member), column = axis_to_set(find_role_axis(&member->roles, chain->column));
    Axes reduction_axes = nest->reduction_axes & shape_axes(&nest->domain);
    Axes feature = axis_to_set(find_role_axis(&member->roles, ROLE_FEATURE));
    ChainProduct product;
    if (!free_axes)
        return !(column && feature) &&
               (!nest->reduction_axes || (reduction_axes && reduction_axes == (column | feature)));
    if (!nest->contraction.left || feature)
        return false;
    if (free_axes == reduction_axes) {
        if (!match_producer(matcher, member, &product))
            return false;
        APPEND(matcher->program->compiler, chain->producers, product);
        return true;
    }
    member->roles.of_axis[__builtin_ctz(free_axes)] = ROLE_FEATURE;
    if (__builtin_popcount(free_axes) > 1 || !column || reduction_axes != column ||
        !match_consumer(chain, member, &product))
        return false;
    APPEND(matcher->program->compiler, chain->consumers, product);
    return true;
}

static void record_tensors(ChainMatcher *matcher, const ChainNest *member) {
    Compiler *c = matcher->program->compiler;
    MmaChain *chain = matcher->chain;
    const Nest *nest = member->nest;
    for (const Statement *statement = nest->statements.items; statement <= &LAST(nest->statements); statement++) {
        Roles roles = get_tensor_roles(statement->target, statement->store, &member->roles);
        ChainTensor *tensor = CLONE(c, ((ChainTensor){member, statement, .roles = roles}));
        MAP_PUT(c, &chain->tensors, statement->target, tensor);
        if (statement->kind != STAGE_REDUCE || has_role(&roles, chain->column) || has_role(&roles, ROLE_FEATURE))
            continue;
        if (has_role(&member->roles, ROLE_FEATURE))
            APPEND(c, chain->feature_reductions, tensor);
        else
            APPEND(c, chain->reductions, tensor);
    }
    FOR_EACH (load, nest->exprs) {
        if (load->kind != EXPR_LOAD || load->tensor->memory_space != SPACE_SCRATCH ||
            !is_permutation(load->tensor, load->index, &nest->domain))
            continue;
        Roles roles = get_tensor_roles(load->tensor, load->index, &member->roles);
        if (has_role(&roles, chain->row) && has_role(&roles, chain->column))
            MAP_PUT(c, &matcher->demanded_roles, load->tensor, CLONE(c, roles));
    }
}

static bool add_member(ChainMatcher *matcher, int n, Roles roles) {
    ChainNest *member = CLONE(matcher->program->compiler, ((ChainNest){matcher->nests.items[n], .roles = roles}));
    if (!has_matching_tile(matcher, member) || !has_supported_statements(member) || !classify_member(matcher, member))
        return false;
    matcher->members[n] = member;
    record_tensors(matcher, member);
    return true;
}

// A second producer joins only after a nest that reads it, so this repeats until nothing changes.
static void add_other_members(ChainMatcher *matcher) {
    for (int n = 1; n < matcher->nests.count; n++) {
        Roles roles;
        if (!matcher->members[n] && infer_roles(matcher, matcher->nests.items[n], &roles) &&
            add_member(matcher, n, roles))
            n = 0;
    }
}

// ---- Legality

// A member may have joined before the writers of its loads, so this checks those again.
static bool has_consistent_loads(const ChainMatcher *matcher, const ChainNest *member, const Map *later_tensors) {
    Roles roles = member->roles;
    bool is_producer = get_axes_without_role(member);
    FOR_EACH (load, member->nest->exprs) {
        const ChainTensor *tensor = find_chain_tensor(matcher->chain, load);
        if (load->kind == EXPR_LOAD && MAP_GET(later_tensors, load->tensor))
            return false;
        if (tensor && (is_producer || load->guard || load->operand_count ||
                       !unify_roles(member->nest, &roles, load->tensor, load->index, &tensor->roles)))
            return false;
    }
    return memcmp(&roles, &member->roles, sizeof roles) == 0;
}

// Sets `*runs_later` if `nest` needs the chain's results. Returns false if it needs a tensor that has columns.
static bool order_outside_nest(const ChainMatcher *matcher, const Nest *nest, Map *later_tensors, bool *runs_later) {
    TensorList tensors = nest_list_tensors(matcher->program, nest);
    FOR_EACH (tensor, tensors) {
        const ChainTensor *written = MAP_GET(&matcher->chain->tensors, tensor);
        if (written && has_role(&written->roles, matcher->chain->column))
            return false;
        *runs_later |= written || MAP_GET(later_tensors, tensor);
    }
    FOR_EACH (statement, nest->statements)
        if (*runs_later)
            MAP_PUT(matcher->program->compiler, later_tensors, statement.target, statement.target);
    return true;
}

// Fills `chain->nests`, and `runs_later` for the other nests. A write in place would make their order matter.
static bool order_nests(const ChainMatcher *matcher, bool *runs_later) {
    MmaChain *chain = matcher->chain;
    Map later_tensors = {0};
    for (int n = 0; n < matcher->nests.count; n++) {
        const Nest *nest = matcher->nests.items[n];
        ChainNest *member = matcher->members[n];
        if (member ? !has_consistent_loads(matcher, member, &later_tensors)
                   : !order_outside_nest(matcher, nest, &later_tensors, &runs_later[n]))
            return false;
        FOR_EACH (statement, nest->statements) {
            const ChainTensor *tensor = MAP_GET(&chain->tensors, statement.target);
            if (statement.target->storage || statement.target->memory.kind == MEMORY_PARAMETER ||
                kind_is_sequential(statement.kind) ||
                (tensor && has_role(&tensor->roles, chain->column) && statement.target->memory_space != SPACE_SCRATCH))
                return false;
        }
        if (member) {
            member->index = chain->nests.count;
            APPEND(matcher->program->compiler, chain->nests, member);
        }
    }
    return true;
}

// ---- Block sizes

// Whether both right operands load the same elements, with the consumer's features as the producer's terms.
static bool can_share_tile(const ChainProduct *producer, const ChainProduct *consumer) {
    const Expr *a = producer->mma.contraction.right, *b = consumer->mma.contraction.right;
    const Shape *domain = &producer->owner->nest->domain;
    Axes k_axes = producer->mma.contraction.k_axes;
    if (a->kind != EXPR_LOAD || b->kind != EXPR_LOAD || a->tensor != b->tensor || a->operand_count ||
        b->operand_count || __builtin_popcount(k_axes) != 1 || producer->mma.block_k != consumer->mma.block_n)
        return false;
    Size point[MAX_RANK] = {0};
    FOR_EACH_BIT (p, shape_axes(&consumer->owner->nest->domain)) {
        int role = consumer->owner->roles.of_axis[p];
        int axis = role == ROLE_FEATURE ? __builtin_ctz(k_axes) : find_role_axis(&producer->owner->roles, role);
        if (domain->sizes[axis] != consumer->owner->nest->domain.sizes[p])
            return false;
        point[p] = size_index(axis, domain->sizes[axis]);
    }
    for (int d = 0; d < a->tensor->shape.rank; d++)
        if (size_substitute_indices(b->index[d], point) != a->index[d])
            return false;
    return true;
}

static void share_tiles(MmaChain *chain) {
    for (ChainProduct *consumer = chain->consumers.items; consumer <= &LAST(chain->consumers); consumer++)
        for (int i = 0; i < chain->producers.count; i++)
            if (can_share_tile(&chain->producers.items[i], consumer))
                consumer->tile_source = i;
}

int get_chain_resident_bytes(const MmaChain *chain) {
    int bytes = 0;
    FOR_EACH (producer, chain->producers)
        bytes += get_smem_tile_bytes(&producer.mma, CHAIN_ROWS);
    return bytes;
}

int get_chain_stage_bytes(const MmaChain *chain) {
    int bytes = 0;
    FOR_EACH (producer, chain->producers)
        bytes += get_smem_tile_bytes(&producer.mma, producer.mma.block_n);
    FOR_EACH (consumer, chain->consumers)
        bytes += consumer.tile_source < 0 ? get_smem_tile_bytes(&consumer.mma, consumer.mma.block_n) : 0;
    return bytes;
}

int get_chain_buffer_bytes(const MmaChain *chain) {
    return get_chain_resident_bytes(chain) + chain->stage_count * get_chain_stage_bytes(chain);
}

// Returns whether the chain then fits the registers and shared memory.
static bool set_block_sizes(MmaChain *chain, int column_block, int stage_count) {
    int accumulator_count = 0;
    chain->column_block = column_block;
    chain->stage_count = stage_count;
    for (int i = 0; i < chain->producers.count + chain->consumers.count; i++) {
        bool is_producer = i < chain->producers.count;
        MmaTile *mma =
            &(is_producer ? chain->producers.items + i : chain->consumers.items + i - chain->producers.count)->mma;
        *(is_producer ? &mma->block_n : &mma->block_k) = column_block;
        mma->block_m = CHAIN_ROWS;
        mma->stage_count = stage_count;
        accumulator_count += CHAIN_ROWS * mma->block_n / BLOCK_THREADS;
    }
    return accumulator_count <= MAX_CHAIN_REGISTERS && get_chain_buffer_bytes(chain) <= MAX_PIPELINE_BYTES;
}

static bool choose_block_sizes(MmaChain *chain) {
    share_tiles(chain);
    for (int column_block = MAX_COLUMN_BLOCK; column_block >= MIN_COLUMN_BLOCK; column_block /= 2)
        for (int stage_count = MAX_CHAIN_STAGES; stage_count >= 2; stage_count--)
            if (set_block_sizes(chain, column_block, stage_count))
                return true;
    return false;
}

// ---- The pass

static bool is_read_outside(const ChainMatcher *matcher, const Tensor *tensor) {
    for (int n = 0; n < matcher->nests.count; n++)
        FOR_EACH (load, matcher->nests.items[n]->exprs)
            if (!matcher->members[n] && load->kind == EXPR_LOAD && load->tensor == tensor)
                return true;
    return false;
}

static void install_chain(const ChainMatcher *matcher, const bool *runs_later) {
    Kernel *kernel = matcher->kernel;
    Nest *head = matcher->nests.items[0];
    head->chain = matcher->chain;
    for (int n = 0; n < matcher->nests.count; n++) {
        const Nest *nest = matcher->nests.items[n];
        if (matcher->members[n] && nest != head)
            loop_append(matcher->program, kernel, head->node, nest->node);
        else if (!matcher->members[n] && !runs_later[n])
            loop_insert_before(matcher->program, kernel, head->node, nest->node);
        FOR_EACH (statement, nest->statements)
            if (matcher->members[n] && statement.target->memory_space == SPACE_SCRATCH &&
                !is_read_outside(matcher, statement.target))
                statement.target->memory_space = SPACE_REGISTER;
    }
    for (int k = 0; k < kernel->axis_count; k++)
        kernel->axes[k].estimated_tile_size = head->tiling.axis[k] == matcher->chain->row ? CHAIN_ROWS : 1;
}

static int find_longest_axis(const Shape *domain, Axes axes) {
    int longest = __builtin_ctz(axes);
    FOR_EACH_BIT (p, axes)
        if (size_estimate(domain->sizes[p]) >= size_estimate(domain->sizes[longest]))
            longest = (int)p;
    return longest;
}

// Tries the chain that starts at nest `first`, with its rows and columns among these axes.
static bool fuse_chain(Program *program, Kernel *kernel, int first, Axes row_axes, Axes column_axes) {
    Compiler *c = program->compiler;
    NestList nests = {kernel->nests.items + first, kernel->nests.count - first, 0};
    const Nest *head = nests.items[0];
    MmaChain *chain = NEW(c, MmaChain);
    chain->row = find_longest_axis(&head->domain, row_axes);
    chain->column = find_longest_axis(&head->domain, column_axes);
    ChainMatcher matcher = {program, kernel, nests, NEW_ARRAY(c, ChainNest *, nests.count), .chain = chain};
    Roles roles = create_empty_roles();
    FOR_EACH_BIT (p, shape_axes(&head->domain) & ~head->reduction_axes)
        roles.of_axis[p] = (int8_t)p;
    if (tiling_get_axes(&head->tiling) & AXIS(chain->column) ||
        size_estimate(head->domain.sizes[chain->row]) < MIN_CHAIN_ROWS || !add_member(&matcher, 0, roles))
        return false;
    add_other_members(&matcher);
    bool *runs_later = NEW_ARRAY(c, bool, nests.count);
    if (!chain->consumers.count || MAX(chain->producers.count, chain->consumers.count) > MAX_CHAIN_PRODUCTS ||
        !order_nests(&matcher, runs_later) || !analyze_column_dependences(chain) || !choose_block_sizes(chain))
        return false;
    FOR_EACH (consumer, chain->consumers)
        if (reads_chain_tensor(chain, consumer.mma.contraction.right))
            return false;
    install_chain(&matcher, runs_later);
    return true;
}

void fuse_contraction_chain(Program *program, Kernel *kernel) {
    if (count_narrow_mmas(kernel) > 2) // a chain covers two layers of a network, and resident operands cover all
        return;
    for (int n = 0; n < kernel->nests.count; n++) {
        const Contraction *contraction = &kernel->nests.items[n]->contraction;
        if (nest_is_mma(kernel, kernel->nests.items[n]) &&
            (fuse_chain(program, kernel, n, contraction->m_axes, contraction->n_axes) ||
             fuse_chain(program, kernel, n, contraction->n_axes, contraction->m_axes)))
            return;
    }
}

const MmaChain *find_kernel_chain(const Kernel *kernel) {
    FOR_EACH (nest, kernel->nests)
        if (nest->chain)
            return nest->chain;
    return NULL;
}
