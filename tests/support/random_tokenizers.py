"""A random tokenizer.json, with texts for it. Both are made of a few fragments, so they meet often.

Its merges are learned with no split at all, so that they would cross any cut that is missing.
"""

import itertools
import unicodedata

from ggufsmith.text.merging import BYTE_ALPHABET
from ggufsmith.text.splits import GPT2_WORDS, SPLITS

SPACE = "▁"
FRAGMENTS = (
    *("  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\x1c", "\x85", "\u180e", "\u2028", "\u3000"),
    *("a", "b", "ab", "get", "Name", "HTTP", "é", "É", "e\u0301", "\u0301", "\u0323", "Жук"),
    *("1", "23", "4567", "²", "٣", "Ⅷ", "'s", "'LL", "'", ".", ",", "!?", "(", "/", "+", "`", "_"),
    *("你好", "。", "の", "한", "\u1112\u1161", "कि", "🙂", "\u200d", "Ⓐ", "🄰", "\0", "\ufffd"),
    *(SPACE, "Ġ", "Ċ", "ſ", "İ", "…", "#", "##", "<", ">", "<s>", "<|x|>", "[UNK]"),
    *("\u212b", "\u037e", "\u0898", "\U00013d14"),  # the last two are newer than some tables
)  # fmt: skip
PREPEND = {"type": "Prepend", "prepend": SPACE}
ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
NFC = {"type": "NFC"}
ODD_NORMALIZERS = (
    *(PREPEND, ESCAPE, NFC, {"type": "NFKC"}, {"type": "Lowercase"}),
    *(PREPEND | {"prepend": " "}, ESCAPE | {"content": "_"}),
    {"type": "Strip", "strip_left": True, "strip_right": False},
)
BEHAVIORS = ("Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous")
OPTIONS = ("special", "lstrip", "rstrip", "single_word", "normalized")


class RandomTokenizer:
    """`kind` is "bytes", "pieces" or "words". `settings` go beside the file's `content`."""

    def __init__(self, kind, random):
        self._random = random
        self._fragments = [" ", " ", *random.sample(FRAGMENTS, random.randint(2, 9))]
        if self._chance(0.3):
            self._fragments.append(self._character())
        self._wanted = [self._text(3) for _ in range(random.randrange(5))]  # to become added tokens
        self.texts = [self._text(12, self._wanted) for _ in range(20)]
        self.texts.append(self._text(2) * random.choice([33, 50, 101]))  # a word may be too long
        self.settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        normalizers, pre_tokenizers, model = getattr(self, f"_{kind}")()
        self._disturb(normalizers, random.choice(ODD_NORMALIZERS))
        self._disturb(pre_tokenizers, self._odd_pre_tokenizer())
        tokens = list(dict.fromkeys(model["vocab"]))
        random.shuffle(tokens)
        ids = model["vocab"] = {token: id for id, token in enumerate(tokens)}
        self.content = {
            "added_tokens": self._added_tokens(ids),
            "normalizer": self._nested(normalizers, "normalizers"),
            "pre_tokenizer": self._nested(pre_tokenizers, "pretokenizers"),
            "post_processor": self._post_processor(ids, closes=kind == "words"),
            "model": model,
        }

    def _bytes(self):
        patterns = list(self._random.choice(list(SPLITS.values())).patterns)
        built_in = patterns[-1] == GPT2_WORDS and self._chance(0.8)
        steps = [self._split({"Regex": x}) for x in patterns[: -1 if built_in else None]]
        last = {"type": "ByteLevel", "add_prefix_space": self._chance(0.03 if steps else 0.5)}
        steps.append(last | {"trim_offsets": True, "use_regex": built_in})
        spelled = [x.encode().decode("latin-1").translate(BYTE_ALPHABET) for x in self._corpus()]
        alphabet = self._most_of(BYTE_ALPHABET, kept="Ġ")
        return [NFC] * self._chance(0.3), steps, self._merging(alphabet, spelled, usual=False)

    def _pieces(self):
        normalizers = [step for step in (NFC, PREPEND, ESCAPE) if self._chance(0.4)]
        self._random.shuffle(normalizers)
        steps = [self._metaspace()] * (ESCAPE not in normalizers or self._chance(0.4))
        steps += [self._split({"String": " "}, 0.8)] * self._chance(0.2)
        spelled = [SPACE + text.replace(" ", SPACE) for text in self._corpus()]
        alphabet = self._most_of(sorted(set("".join(spelled)) - {"Ġ"}), kept=SPACE, chance=0.7)
        model = self._merging(alphabet, spelled, usual=True)
        if self._chance(0.8):
            # With only some of them, the library puts an unknown token after the bytes that follow.
            gaps = 0 if "unk_token" in model else 0.5
            model["vocab"] += self._most_of([f"<0x{byte:02X}>" for byte in range(256)], chance=gaps)
        return normalizers, steps, model

    def _words(self):
        lowercase = self._chance(0.5)
        normalizer = {"type": "BertNormalizer", "lowercase": lowercase}
        normalizer |= {key: self._chance(0.97) for key in ("clean_text", "handle_chinese_chars")}
        normalizer["strip_accents"] = self._random.choice([None, True, False])
        text = " ".join(self._corpus())
        text += text.lower() + unicodedata.normalize("NFD", text.lower())
        starts = (self._random.randrange(len(text)) for _ in range(150))
        parts = [text[at : at + self._random.choice([1, 1, 2, 4])].strip() or "a" for at in starts]
        vocab = ["[UNK]", *(self._random.choice(["", "##"]) + part for part in parts)]
        model = {"type": "WordPiece", "vocab": vocab, "unk_token": "[UNK]"}
        model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        self.settings["unk_token"] = "[UNK]"
        if self._chance(0.03):
            model["unk_token"] = vocab[-1]
        return [normalizer], [{"type": "BertPreTokenizer"}], model

    def _merging(self, alphabet, spelled, usual):
        """`usual` is what most such files say of byte fallback and of unknown tokens."""
        random, vocab, merges = self._random, list(alphabet), []
        known, texts = set(alphabet), [list(text) for text in spelled]
        for _ in range(random.randrange(80)):
            symbols = random.choice(texts)
            at = random.randrange(len(symbols) + 1)
            if len(pair := symbols[at : at + 2]) == 2 and known.issuperset(pair):
                symbols[at : at + 2] = ["".join(pair)]
                known.add(symbols[at])
                vocab.append(symbols[at])
                if pair not in merges or self._chance(0.1):
                    merges.append(pair)
        if self._chance(0.2):
            random.shuffle(merges)
        vocab += [text[: random.randint(1, 6)] for text in spelled[:8] if text]  # no merge's result
        model = {"type": "BPE", "vocab": vocab, "ignore_merges": self._chance(0.3)}
        model["merges"] = merges if self._chance(0.5) else list(map(" ".join, merges))
        model |= {key: usual ^ self._chance(0.1) for key in ("byte_fallback", "fuse_unk")}
        if usual ^ self._chance(0.1):
            vocab.append("<unk>")
            model["unk_token"] = "<unk>"
        if "<unk>" in vocab and self._chance(0.9):
            self.settings["unk_token"] = "<unk>"
        if self._chance(0.01):
            model["end_of_word_suffix"] = "a"
        return model

    def _added_tokens(self, ids):
        new_ids = itertools.count(len(ids))
        added = {}
        for text in dict.fromkeys(filter(None, self._wanted)):
            options = {option: self._chance(0.3) for option in OPTIONS}
            # On purpose, no merging of ours yields a control token.
            options["special"] &= text not in ids
            added[text] = {"id": ids[text] if text in ids else next(new_ids), **options}
        if unknown := self.settings.get("unk_token"):
            options = dict.fromkeys(OPTIONS, False) | {"special": True}
            added[unknown] = {"id": ids[unknown], **options}
        return [{"content": text, **token} for text, token in added.items()]

    def _post_processor(self, ids, closes):
        steps = []
        for _ in range(1 if closes else self._random.choice([0, 0, 1, 1, 1]) + self._chance(0.02)):
            first, last = self._random.sample(sorted(ids.items()), 2)
            if self._chance(0.2):
                steps.append({"type": "BertProcessing", "cls": first, "sep": last})
                continue
            single = [{"Sequence": {"id": "A", "type_id": 0}}] * (1 + self._chance(0.02))
            for at, name in (0, "first"), (3, "last"):
                if closes or self._chance(0.5):
                    single.insert(at, {"SpecialToken": {"id": name, "type_id": 0}})
            special = {
                name: {"id": name, "ids": [id], "tokens": [text]}
                for name, (text, id) in (("first", first), ("last", last))
            }
            template = {"single": single, "pair": single, "special_tokens": special}
            steps.append({"type": "TemplateProcessing", **template})
        return self._nested(steps, "processors")

    def _metaspace(self):
        step = {"type": "Metaspace", "replacement": SPACE}
        if self._chance(0.1):  # as before tokenizers 0.15
            return step | {"add_prefix_space": True}
        scheme = self._random.choice(["always", "first", "never"])
        return step | {"prepend_scheme": scheme, "split": self._chance(0.4)}

    def _split(self, pattern, odd=0.04):
        behavior = self._random.choice(BEHAVIORS) if self._chance(odd) else "Isolated"
        invert = self._chance(0.8 if behavior == "Removed" else odd)
        return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}

    def _odd_pre_tokenizer(self):
        digits = {"type": "Digits", "individual_digits": self._chance(0.5)}
        steps = [digits, {"type": "Whitespace"}, self._metaspace(), self._split({"String": " "}, 1)]
        return self._random.choice(steps)

    def _disturb(self, steps, extra):
        """Now and then, one more step anywhere, or one less."""
        if self._chance(0.08):
            steps.insert(self._random.randint(0, len(steps)), extra)
        elif steps and self._chance(0.03):
            del steps[self._random.randrange(len(steps))]

    def _nested(self, steps, children):
        if len(steps) < 2 and self._chance(0.7):
            return steps[0] if steps else None
        cut = self._random.randint(0, len(steps))
        inner = [{"type": "Sequence", children: steps[cut:]}] if self._chance(0.2) else steps[cut:]
        return {"type": "Sequence", children: steps[:cut] + inner}

    def _corpus(self):
        return [*self.texts[:-1], *(unicodedata.normalize("NFC", text) for text in self.texts[:5])]

    def _text(self, most, more=()):
        return "".join(
            self._random.choices([*self._fragments, *more], k=self._random.randint(0, most))
        )

    def _character(self):
        end = self._random.choice([0x250, 0x3400, 0x20000])
        return chr(self._random.randrange(end)).encode(errors="replace").decode()

    def _most_of(self, tokens, kept="", chance=0.1):
        share = 0.2 * self._chance(chance)
        return [token for token in tokens if token == kept or not self._chance(share)]

    def _chance(self, share):
        return self._random.random() < share
