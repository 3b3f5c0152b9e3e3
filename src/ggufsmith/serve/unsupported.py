"""The fields of OpenAI, llama-server and vLLM that would change an answer, and that we lack.

Each has the values, beside null, with which it changes nothing. A field that only tunes one of
these, as `mirostat_tau` does, needs no row.
"""

from collections.abc import Mapping

from ggufsmith.serve.refusals import Refusal

Neutral = Mapping[str, tuple[object, ...]]

_OPENAI: Neutral = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_LLAMA_SERVER: Neutral = {
    "adaptive_target": (-1, -0.01),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "response_fields": ([],),
    "return_tokens": (False,),
    "t_max_predict_ms": (-1, 0),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_VLLM: Neutral = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "ec_transfer_params": ({},),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "min_tokens": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": ({},),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structural_tag": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}
IN_GENERATION: Neutral = {**_OPENAI, **_LLAMA_SERVER, **_VLLM}
IN_COMPLETIONS: Neutral = {"tools": ([],), "tool_choice": ("auto",)}
IN_CHATS: Neutral = {"add_special_tokens": (False,), "chat_template": ("",), "echo": (False,)}
IN_MESSAGES: Neutral = {"audio": (), "function_call": ()}
IN_STRUCTURED_OUTPUTS: Neutral = {
    "disable_any_whitespace": (False,),
    "structural_tag": (),
    "whitespace_pattern": (),
}
IN_EMBEDDINGS: Neutral = {
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "messages": (),
}
WITH_STOPS: Neutral = {"include_stop_str_in_output": (False,)}
WITH_REASONING: Neutral = {
    "reasoning_budget_tokens": (-1,),
    "reasoning_format": ("auto", "deepseek"),
    "thinking_budget_tokens": (-1,),
    "thinking_token_budget": (-1,),
}


def of_normalizing(normalized: bool) -> Neutral:
    """An embedder's vectors are normalized or not as its source says."""
    same = (normalized,)
    return {"embd_normalize": (2 if normalized else -1,), "normalize": same, "use_activation": same}


def refuse(table: Neutral, fields: Mapping[str, object], within: str = "") -> None:
    for name, neutral in table.items():
        if fields.get(name) not in (None, *neutral):
            raise Refusal.unsupported(within + name)
