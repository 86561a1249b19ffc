"""The model of `models/language/` behind the forward passes of a transformers model and its causal-LM head."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.configuration_utils import GenerationMode
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import logging
from transformers.utils.generic import can_return_tuple

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.integrations.transformers.inputs import (
    CACHE_KEY,
    CANNOT_GO_BACK,
    RecurrentCache,
    Rows,
    check_keywords,
    given_cache,
    given_tokens,
)
from twinops.integrations.transformers.pretrained import TwinopsConfig, TwinopsPreTrainedModel
from twinops.models.language import language_model_class
from twinops.models.language.base import Block, Stack
from twinops.models.language.mixers import LayerCache, layer_layouts
from twinops.models.layers import Linear, NormWeight, is_plain_matmul
from twinops.ops import Ops
from twinops.parity.gate.first_use import FirstUse

_IGNORED = -100
_log = logging.get_logger("transformers.twinops")
_read_rows = torch.compiler.disable(lambda *args: Rows(*args))  # it branches on the marks' values


class DecoderLayer(GradientCheckpointingLayer, Block):
    """A block that transformers can checkpoint, and accelerate can offload."""

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not hasattr(self, "_hf_hook"):
            return Block.forward(self, *args, **kwargs)
        with _uncalled_weights_loaded(self):
            return Block.forward(self, *args, **kwargs)


@contextmanager
def _uncalled_weights_loaded(block: nn.Module) -> Iterator[None]:
    """Load the offloaded weights of modules that are never called, which accelerate would not fetch."""
    accelerate = import_extra("accelerate.utils", "device_map", "transformers")
    with ExitStack() as loaded:
        for module in block.modules():
            if type(module).forward is nn.Module.forward:
                loaded.enter_context(accelerate.align_module_device(module))
        yield


class FinalNorm(NormWeight):
    """The final norm as a module that is called, since `device_map` and FSDP may place it by itself."""

    def __init__(self, width: int, eps: float, ops: Ops) -> None:
        super().__init__(width)
        self.eps, self.ops = eps, ops

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.ops.add_rms_norm(x, residual, self.weight, self.eps)[0]


class TwinopsModel(TwinopsPreTrainedModel, Stack):
    """A language model without its head. `ops` is as for `--ops`, and each call is certified on first use."""

    block_type = DecoderLayer
    _input_embed_layer = "embeddings"
    _keys_to_ignore_on_load_unexpected = ["^lm_head.weight$"]  # noqa: RUF012

    def __init__(self, config: TwinopsConfig, *, ops: str = "fast") -> None:
        super().__init__(config)
        self._settings, self._serving = config.to_twinops(), FirstUse(ops, _log.info)
        self.ops, self.gradient_checkpointing = self._serving.ops, False
        self.add_layers(self._settings, self.ops, language_model_class(config.model_type).mixer_type)
        self.norm = FinalNorm(config.hidden_size, config.norm_eps, self.ops)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def set_input_embeddings(self, value: Any) -> None:
        self.embeddings = value

    def write_certificate(self, path: str | Path) -> None:
        """Write the verdicts on the calls so far."""
        self._serving.write(Path(path))

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: RecurrentCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        cache: RecurrentCache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Run the blocks. `cache` and `past_key_values` are one argument, and `kwargs` may mark packed documents."""
        check_keywords(kwargs)
        tokens = given_tokens(input_ids, inputs_embeds, self.config.hidden_size)
        embedded = self.embeddings(tokens) if inputs_embeds is None else tokens
        cache = given_cache(cache, past_key_values)
        marks = {"attention_mask": attention_mask, "position_ids": position_ids, "use_cache": use_cache, **kwargs}
        rows = _read_rows(self, marks, embedded, cache)
        if (cache := self._cache_to_extend(cache, use_cache, rows)) is not None:
            cache.state.layers = cache.state.layers or [LayerCache() for _ in self.layers]
            cache.rows = len(embedded)
        state = None if cache is None else cache.state
        wanted = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        inputs: list[Tensor] | None = [] if wanted else None

        layouts = layer_layouts(self._settings, embedded, rows.cu_seqlens, cache=state, padding=rows.padding)
        hidden = rows.to_places(self.norm(*self.run_blocks(rows.to_front(embedded), layouts, state, inputs)))
        if state is not None:
            state.advance(embedded.shape[1], rows.padding)
        every: Any = None if inputs is None else (*map(rows.to_places, inputs), hidden)
        extended: dict[str, Any] = {CACHE_KEY: cache}
        return BaseModelOutputWithPast(last_hidden_state=hidden, hidden_states=every, **extended)

    def _cache_to_extend(self, cache: RecurrentCache | None, use_cache: bool | None, rows: Rows) -> Any:
        """Return the given cache, a new one or None. By default, only a call that could be continued makes one."""
        if cache is None and not use_cache:
            by_default = use_cache is None and self.config.use_cache and not self.training and not rows.marks
            return RecurrentCache() if by_default else None
        if rows.marks:
            raise UsageError(
                f"packed documents are marked by {' and '.join(rows.marks)}, and a cache would join them: "
                "pass use_cache=False, or give each its own row"
            )
        if self.training and self.gradient_checkpointing and torch.is_grad_enabled():
            raise UsageError("gradient checkpointing would extend the cache twice: pass use_cache=False")
        return RecurrentCache() if cache is None else cache


class TwinopsForCausalLM(TwinopsPreTrainedModel, GenerationMixin):
    """A language model. With `skip_logits`, a call with labels in training mode returns the loss and no logits."""

    base_model_class: ClassVar[type[TwinopsModel]]
    _tied_weights_keys = {"lm_head.weight": "model.embeddings.weight"}  # noqa: RUF012

    def __init__(self, config: TwinopsConfig, *, ops: str = "fast", skip_logits: bool = False) -> None:
        super().__init__(config)
        self.model = self.base_model_class(config, ops=ops)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, config.initializer_range)
        self.vocab_size, self.skip_logits = config.vocab_size, skip_logits
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embeddings

    def set_input_embeddings(self, value: Any) -> None:
        self.model.embeddings = value

    def write_certificate(self, path: str | Path) -> None:
        """Write the verdicts on the calls so far."""
        self.model.write_certificate(path)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Save as transformers does. peft 0.18 unties a head that it trains, and leaves the config saying "tied"."""
        head, embeddings = self.lm_head.weight, self.model.embeddings.weight
        if head is not embeddings and not (head.is_meta or embeddings.is_meta):  # offloading hides the tie
            self.config.tie_word_embeddings = False
        return super().save_pretrained(*args, **kwargs)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: RecurrentCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: RecurrentCache | None = None,
        skip_logits: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Return the logits, and the loss if there are `labels` or `shift_labels`."""
        shifted, count = kwargs.pop("shift_labels", None), kwargs.pop("num_items_in_batch", None)
        has_labels = labels is not None or shifted is not None
        if skip_logits and not has_labels:
            raise UsageError("skip_logits needs labels or shift_labels")
        if skip_logits is None:
            skip_logits = self.skip_logits and self.training and has_labels
        marks = {"attention_mask": attention_mask, "position_ids": position_ids, "use_cache": use_cache, **kwargs}
        cache = given_cache(cache, past_key_values)
        tokens = given_tokens(input_ids, inputs_embeds, self.config.hidden_size)
        last = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        # The labels are checked first, so that a refused call leaves the cache as it was.
        if shifted is None and labels is not None:
            shifted = self._shift(labels, tokens, marks, cache)
        elif shifted is not None and shifted.shape not in (tokens.shape[:2], tokens[:, last].shape[:2]):
            raise UsageError(f"shift_labels must have shape {list(tokens.shape[:2])}, not {list(shifted.shape)}")
        outputs = self.model(input_ids=input_ids, inputs_embeds=inputs_embeds, cache=cache, return_dict=True, **marks)

        hidden = outputs.last_hidden_state
        logits: Any = None if skip_logits else self.lm_head(hidden[:, last])
        loss: Any = None
        if shifted is not None:
            scored = hidden if shifted.shape == hidden.shape[:2] else hidden[:, last]
            has_logits = logits is not None and logits.shape[:2] == shifted.shape
            in_order = isinstance(last, slice) or scored is not hidden
            loss = self._loss(scored, logits if has_logits and in_order else None, shifted, count)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE_KEY: outputs.get(CACHE_KEY)}
        )

    def _shift(self, labels: Tensor, tokens: Tensor, marks: dict[str, Any], cache: RecurrentCache | None) -> Tensor:
        """Return each token's target. Neither padding nor the first token of a document is one."""
        if labels.shape != tokens.shape[:2]:
            raise UsageError(f"labels must have the shape [B, T] of the tokens, not {list(labels.shape)}")
        predicted = _read_rows(self.model, marks, tokens, cache).predicted.to(labels.device)
        return pad(labels[:, 1:].masked_fill(~predicted, _IGNORED), (0, 1), value=_IGNORED)

    def _loss(self, hidden: Tensor, logits: Tensor | None, targets: Tensor, count: Any) -> Tensor:
        """Return the summed cross-entropy over `count`, which is by default the number of targets."""
        if count is None:
            count = (targets != _IGNORED).sum().clamp(min=1)
        if logits is None and is_plain_matmul(self.lm_head):
            total = self.model.ops.linear_cross_entropy(hidden, self.lm_head.weight, targets.to(hidden.device))
            return total / torch.as_tensor(count, device=total.device)
        logits = self.lm_head(hidden) if logits is None else logits
        options = {"shift_labels": targets.contiguous(), "num_items_in_batch": count}
        return self.loss_function(logits=logits, labels=None, vocab_size=logits.shape[-1], **options)

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        *_: Any,
        **__: Any,
    ) -> None:
        if generation_mode == GenerationMode.ASSISTED_GENERATION or generation_config.is_assistant:
            raise UsageError(f"assisted decoding and prompt lookup are not supported: {CANNOT_GO_BACK}")
        if (kind := generation_config.cache_implementation) not in (None, "dynamic"):
            raise UsageError(f"cache_implementation={kind!r} is not supported: the model has a cache of its own")
        given = given_cache(model_kwargs.pop("cache", None), model_kwargs.pop("past_key_values", None))
        if given is not None or generation_config.use_cache is not False:
            model_kwargs[CACHE_KEY] = RecurrentCache() if given is None else given

    def _prepare_position_ids_for_generation(self, *_: Any, **__: Any) -> None:
        """Make none. The model counts each row's real tokens, and transformers' count restarts after right padding."""
