"""`MutationLoss` for the CPU, with its gradient in closed form.

A map is one logit tensor: map 0 is the fused output, and map i + 1 is stage i. A term is one Dice plus cross-entropy
loss. Term 0 is the output's. Term t sums the stages whose bits are set in t, so the terms from 2^i to 2^(i+1) are the
earlier ones with stage i added. The exponential of a sum (Eq. 22) is a product, so 16 terms need five exponentials.

Tensors have shape (block, term or map, class, pixel). With blocks of pixels outermost, every operation assigns the same
pixels to a CPU thread, which then finds them in its cache. For the same reason the blocks are processed in chunks, and
the backward pass recomputes the products instead of reading them from memory. The class axis has one additional row,
which duplicates each pixel's target class, so that this class is gathered once per map instead of once per term.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shared_networks.losses import DICE_SMOOTHING, IGNORE_INDEX, MutationLoss

CHUNK_ELEMENT_COUNT = 2_700_000  # probabilities per chunk, chosen to fit in a CPU's cache
MAX_BLOCK_SIZE = 2048  # pixels
_UNDERFLOW_THRESHOLD = 1e-25  # smallest softmax denominator that is computed as a sum of products


class FastMutationLoss(MutationLoss):
    """`MutationLoss` in a third of the time on a CPU. It takes the same arguments.

    Other devices run the base class, because this implementation branches on tensor values, which synchronizes a GPU.
    """

    def sum_terms(self, output: Tensor, stages: list[Tensor], target: Tensor) -> Tensor:
        """Compute the result of `MutationLoss.sum_terms`."""
        if not output.is_cpu:
            return super().sum_terms(output, stages, target)
        return _MutationLossFunction.apply(target.flatten(), self.lambda_dice, self.lambda_ce, output, *stages)


class _MutationLossFunction(torch.autograd.Function):
    """Sum Eq. 20 over all terms, for a flattened target and maps of shape (B, C, H, W)."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, lambda_dice: float, lambda_ce: float, *logit_maps: Tensor) -> Tensor:
        membership = _build_membership_matrix(logit_maps)
        term_count, map_count = membership.shape
        class_count = logit_maps[0].shape[1]
        target_blocks, valid_mask, class_sizes = _split_target_into_blocks(target, class_count)
        block_count, _, _, block_size = target_blocks.shape
        map_blocks = [logits.movedim(1, -1).reshape(-1, block_size, class_count).mT for logits in logit_maps]

        exponentials = membership.new_empty(block_count, map_count, class_count + 1, block_size)
        chunks, term_buffer = _allocate_chunks(exponentials, term_count)
        inverse_normalizers = membership.new_empty(block_count, term_count, 1, block_size)
        intersections, probability_norms = membership.new_zeros(2, block_count, term_count, class_count)
        log_likelihood = membership.new_zeros(())
        log_space_probabilities = {}  # by chunk start, for the chunks whose products underflow
        for chunk in chunks:
            chunk_maps = [blocks[chunk] for blocks in map_blocks]
            chunk_target = target_blocks[chunk]
            logits = _stack_shifted_logits(chunk_maps, chunk_target, out=exponentials[chunk])
            if valid_mask is not None:
                logits.mul_(valid_mask[chunk])
            log_likelihood += logits[:, :, -1].sum((0, 2)) @ membership.sum(0)
            logits.mul_(math.log2(math.e)).exp2_()  # fills `exponentials`; base 2 has the faster kernels
            probabilities = _multiply_maps_by_term(exponentials[chunk], term_buffer)
            normalizers = torch.sum(probabilities[:, :, :-1], 2, keepdim=True, out=inverse_normalizers[chunk])
            if normalizers.min() < _UNDERFLOW_THRESHOLD:  # stages predict different classes with very large logits
                logits = _stack_shifted_logits(chunk_maps, chunk_target, out=logits)
                term_logits = torch.einsum("tm,bmcp->btcp", membership, logits)
                log_normalizers = term_logits[:, :, :-1].logsumexp(2, keepdim=True)
                probabilities = term_logits.sub_(log_normalizers).exp_()
                log_space_probabilities[chunk.start] = probabilities
                if valid_mask is not None:
                    probabilities.mul_(valid_mask[chunk])
                    log_normalizers.mul_(valid_mask[chunk])
                log_likelihood -= log_normalizers.sum()
            else:
                log2_normalizers = normalizers.log2()
                normalizers.reciprocal_()  # fills `inverse_normalizers`
                if valid_mask is not None:  # ignored pixels get probability 0 for every class
                    log2_normalizers.mul_(valid_mask[chunk])
                    inverse_normalizers[chunk].mul_(valid_mask[chunk])
                log_likelihood -= log2_normalizers.sum() * math.log(2)
                probabilities.mul_(inverse_normalizers[chunk])
            torch.linalg.vector_norm(probabilities[:, :, :-1], dim=3, out=probability_norms[chunk])
            term_target = _expand_target(chunk_target, term_count)[:, :, 0]
            intersections[chunk].scatter_add_(2, term_target, probabilities[:, :, -1])

        denominator = probability_norms.square().sum(0) + class_sizes + DICE_SMOOTHING
        dice = (2 * intersections.sum(0) + DICE_SMOOTHING) / denominator
        dice_scale = 2 * lambda_dice / class_count / denominator
        valid_pixel_count = len(target) if valid_mask is None else max(int(class_sizes.sum()), 1)
        ctx.save_for_backward(target_blocks, exponentials, inverse_normalizers, dice, dice_scale)
        ctx.ce_weight = lambda_ce / valid_pixel_count
        ctx.log_space_probabilities = log_space_probabilities
        ctx.valid_mask = valid_mask
        ctx.map_shape = logit_maps[0].shape
        ctx.map_dtype = logit_maps[0].dtype
        return lambda_dice * (1 - dice).mean(1).sum() - ctx.ce_weight * log_likelihood

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        target_blocks, exponentials, inverse_normalizers, dice, dice_scale = ctx.saved_tensors
        batch_size, class_count, *spatial_size = ctx.map_shape
        block_count, map_count, _, block_size = exponentials.shape
        term_count = len(dice)
        chunks, term_buffer = _allocate_chunks(exponentials, term_count)
        grad_maps = exponentials.new_empty(map_count, block_count, block_size, class_count, dtype=ctx.map_dtype)
        grad_buffer = torch.empty_like(term_buffer)
        dice_scale = dice_scale * grad_output
        ce_weight = ctx.ce_weight * grad_output
        for chunk in chunks:
            chunk_target = target_blocks[chunk]
            probabilities = ctx.log_space_probabilities.get(chunk.start)
            if probabilities is None:
                probabilities = _multiply_maps_by_term(exponentials[chunk], term_buffer)
                probabilities.mul_(inverse_normalizers[chunk])
            class_probabilities, target_probability = probabilities.split(class_count, 2)

            # With p the probabilities, g = p * dL/dp is `grad_classes`, plus `grad_target` in the target class.
            grad_terms = grad_buffer[: len(probabilities)]
            grad_classes, grad_target = grad_terms.split(class_count, 2)
            term_target = _expand_target(chunk_target, term_count)[:, :, 0]
            target_scale = dice_scale.expand(len(probabilities), -1, -1).gather(2, term_target)
            torch.addcmul(-ce_weight, target_scale[:, :, None], target_probability, value=-1, out=grad_target)
            if ctx.valid_mask is not None:
                grad_target.mul_(ctx.valid_mask[chunk])
            torch.mul(class_probabilities, (dice_scale * dice)[..., None], out=grad_classes)
            grad_classes.mul_(class_probabilities)
            # The gradient with respect to the input of softmax is g - p * sum(g).
            grad_classes.addcmul_(class_probabilities, grad_terms.sum(2, keepdim=True), value=-1)

            grad_map_classes, grad_map_target = _sum_terms_by_map(grad_terms, map_count).split(class_count, 2)
            grad_map_classes.scatter_add_(2, _expand_target(chunk_target, map_count), grad_map_target.clone())
            grad_maps[:, chunk].permute(1, 0, 3, 2).copy_(grad_map_classes)
        grad_logits = grad_maps.view(map_count, batch_size, *spatial_size, class_count).movedim(-1, 2)
        return None, None, None, *grad_logits


def _build_membership_matrix(logit_maps: Sequence[Tensor]) -> Tensor:
    """Return a (term, map) matrix that is 1 where the term includes the map (Eq. 21), in at least float32."""
    stage_count = len(logit_maps) - 1
    rows = []
    for term_index in range(2**stage_count):
        stage_bits = [(term_index >> stage_index) & 1 for stage_index in range(stage_count)]
        rows.append([term_index == 0, *stage_bits])
    dtype = torch.promote_types(logit_maps[0].dtype, torch.float32)
    return torch.tensor(rows, dtype=dtype, device=logit_maps[0].device)


def _split_target_into_blocks(target: Tensor, class_count: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the target as (block, 1, 1, pixel), its valid mask if any pixel is ignored, and the class sizes."""
    block_size = next(size for size in range(MAX_BLOCK_SIZE, 0, -1) if len(target) % size == 0)
    target_blocks = target.view(-1, 1, 1, block_size)
    class_sizes = torch.bincount(target, minlength=class_count)
    max_index = len(class_sizes) - 1
    if max_index != IGNORE_INDEX or class_count > IGNORE_INDEX:
        return target_blocks, None, class_sizes
    valid_mask = target_blocks != IGNORE_INDEX
    return target_blocks * valid_mask, valid_mask, class_sizes[:class_count]


def _allocate_chunks(exponentials: Tensor, term_count: int) -> tuple[list[slice], Tensor]:
    """Return the block range of each chunk, and an uninitialized buffer for the terms of one chunk."""
    block_count, _, row_count, block_size = exponentials.shape
    blocks_per_chunk = max(CHUNK_ELEMENT_COUNT // (term_count * row_count * block_size), 1)
    chunks = [slice(start, start + blocks_per_chunk) for start in range(0, block_count, blocks_per_chunk)]
    term_buffer = exponentials.new_empty(min(blocks_per_chunk, block_count), term_count, row_count, block_size)
    return chunks, term_buffer


def _stack_shifted_logits(logit_maps: Sequence[Tensor], target_blocks: Tensor, out: Tensor) -> Tensor:
    """Write every map minus its per-pixel maximum into `out`, followed by the row of the target class."""
    class_rows = out[:, :, :-1]
    for map_index, logits in enumerate(logit_maps):
        class_rows[:, map_index] = logits
    class_rows.sub_(class_rows.amax(2, keepdim=True))
    out[:, :, -1:] = class_rows.gather(2, _expand_target(target_blocks, len(logit_maps)))
    return out


def _expand_target(target_blocks: Tensor, size: int) -> Tensor:
    """Broadcast the target's class indices to `size` terms or maps."""
    return target_blocks.expand(-1, size, -1, -1)


def _multiply_maps_by_term(factors: Tensor, term_buffer: Tensor) -> Tensor:
    """Return the product of `factors` over the maps of each term, as a view of `term_buffer`."""
    products = term_buffer[: len(factors)]
    products[:, 0] = factors[:, 0]
    for stage_index in range(factors.shape[1] - 1):
        first_term = 2**stage_index  # the term that consists of this stage alone
        stage_factor = factors[:, stage_index + 1]
        products[:, first_term] = stage_factor
        torch.mul(products[:, 1:first_term], stage_factor[:, None], out=products[:, first_term + 1 : 2 * first_term])
    return products


def _sum_terms_by_map(terms: Tensor, map_count: int) -> Tensor:
    """Return, for each map, the sum of the `terms` that include it. Overwrites `terms`."""
    sums = terms.new_empty(len(terms), map_count, *terms.shape[2:])
    sums[:, 0] = terms[:, 0]
    for stage_index in reversed(range(map_count - 1)):
        first_term = 2**stage_index
        torch.sum(terms[:, first_term : 2 * first_term], 1, out=sums[:, stage_index + 1])
        terms[:, 1:first_term] += terms[:, first_term + 1 : 2 * first_term]
    return sums
