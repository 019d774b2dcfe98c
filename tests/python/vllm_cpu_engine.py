"""What vLLM's engine lacks on `vllm_platform.Host`: a worker, attention and a router, in torch."""

from contextlib import nullcontext

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  It stands in for streams and events.
from vllm import _cpu_ops, _custom_ops
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_workers import Informant


class HostWorker(Informant):
    def init_device(self):
        self.device = torch.device("cpu")
        torch.manual_seed(0)  # Tensor-parallel ranks must sample the same tokens.
        place = self.rank, self.distributed_init_method, self.local_rank
        init_worker_distributed_environment(self.vllm_config, *place, "gloo")
        self.model_runner = StandaloneCPUModelRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

    def determine_available_memory(self):
        return 2**26

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)


def store(key, value, key_cache, value_cache, slots, *_, **__):
    used, size = slots >= 0, key_cache.shape[2]
    for cache, rows in (key_cache, key), (value_cache, value):
        cache[slots[used] // size, :, slots[used] % size] = rows[used]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **more):
    for i, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[i : i + 2].tolist())
        blocks = more["block_table"][i, : -(-length // key_cache.shape[2])]
        k, v = (
            x[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for x in (key_cache, value_cache)
        )
        q = query[rows].transpose(0, 1)
        age = torch.arange(length - q.shape[1], length)[:, None] - torch.arange(length)
        sees = (age >= 0) & (
            age < (more["sliding_window"] if more["sliding_window"] > 0 else length)
        )
        output[rows] = torch.nn.functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), sees, scale=more["scale"], enable_gqa=True
        ).transpose(0, 1)


def route(weights, ids, _, logits, renormalize=False, *__, **___):
    found = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(found.values / found.values.sum(1, True) if renormalize else found.values)
    ids.copy_(found.indices)


cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
cpu_attn.ops.cpu_attn_reshape_and_cache, cpu_attn.ops.cpu_attention_with_kv_cache = store, attend
_custom_ops.topk_softmax = route


def spans(requests, starts):
    """For each request of a step: its place in the step, its number, and its tokens' rows."""
    starts = starts.tolist()
    return [(i, r, torch.arange(*starts[i : i + 2])) for i, r in enumerate(requests.tolist())]


def operator(function):
    setattr(_cpu_ops, f"{function.__name__}_cpu", function)


@operator
def prepare_prefill_inputs(ids, _, requests, starts, tokens, __, done):
    for _, r, rows in spans(requests, starts):
        ids[rows] = tokens[r, done[r] + rows - rows[0]]


@operator
def prepare_pos_seq_lens(requests, starts, done, positions, lengths):
    lengths.zero_()
    for i, r, rows in spans(requests, starts):
        positions[rows], lengths[i] = done[r] + rows - rows[0], done[r] + len(rows)


@operator
def combine_sampled_and_draft_tokens(ids, requests, last, starts, lengths, prompts, *_):
    for i, r, rows in spans(requests, starts):
        if lengths[i] > prompts[r]:
            ids[rows[-1]] = last[r].item()
    return starts[1 : len(requests) + 1].long() - 1


@operator
def post_update(requests, done, last, _, sampled, counts, __, starts, tokens, totals):
    for i, r, rows in spans(requests, starts):
        done[r] += len(rows)
        if counts[i]:
            last[r] = tokens[r, totals[r]] = sampled[i, 0]
            totals[r] += 1


@operator
def gather_block_table(table, out, requests, *_):
    out[: len(requests)] = table[requests]


@operator
def compute_slot_mapping(table, slots, requests, starts, positions, size, _, padding):
    slots.fill_(padding)
    for _, r, rows in spans(requests, starts):
        slots[rows] = table[r, positions[rows] // size] * size + positions[rows] % size


@operator
def gumbel_sample(logits, *_):
    return torch.multinomial(logits.float().softmax(1), 1)[:, 0]


@operator
def get_prompt_logprobs_token_ids(count, starts, requests, done, tokens):
    return torch.cat(
        [tokens[r, done[r] + 1 + rows - rows[0]] for _, r, rows in spans(requests, starts)]
    ).long()
