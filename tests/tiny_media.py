"""Small random models that take images or have an encoder, and pictures and speech for them.

Each `save_` writes a folder as the Hub has them, and returns transformers' model and processor.
"""

import base64
import io
import subprocess

import numpy as np
import tokenizers
import transformers
from PIL import Image

from tests import tiny

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"

TEMPLATE = (
    "{% for m in messages %}{{ m.role.upper() }}: {% for part in m.content %}"
    "{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %} {% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)
_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
}
_HALVES = {
    "d_model": 32,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 56,
    "decoder_ffn_dim": 72,
}


def byte_tokenizer(*special, single="<s> $A"):
    """A token for each byte, after `<pad>`, `<s>` and `</s>` and before the `special` ones."""
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    core.add_special_tokens([*names[:3], *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def save_llava(folder, **settings):
    """An image takes 16 tokens, in place of `<image>`."""
    tokenizer = byte_tokenizer("<image>")
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "patch_size": 8, **_TOWER},
        **_language_model(tokenizer) | settings,
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        num_additional_image_tokens=1,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        chat_template=TEMPLATE,
    )
    return _save(folder, config, transformers.AutoModelForImageTextToText, processor)


def save_idefics3(folder):
    """An image is cut into at most 3 x 3 tiles of 16 tokens."""
    cells = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    marks = "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"
    tokenizer = byte_tokenizer(*marks, *cells)
    config = transformers.Idefics3Config(
        vision_config={"patch_size": 4, **_TOWER}, pad_token_id=0, **_language_model(tokenizer)
    )
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**sizes),
        tokenizer,
        image_seq_len=16,
        chat_template=TEMPLATE,
    )
    return _save(folder, config, transformers.AutoModelForImageTextToText, processor)


def save_bart(folder, **settings):
    tokenizer = byte_tokenizer(single="<s> $A </s>")
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "forced_eos_token_id": None}
    config = transformers.BartConfig(
        vocab_size=len(tokenizer), max_position_embeddings=96, **ids | _HALVES | settings
    )
    model, _ = _save(folder, config, transformers.AutoModelForSeq2SeqLM, tokenizer)
    model.final_logits_bias.normal_()
    model.save_pretrained(folder)
    return model, tokenizer


def save_whisper(folder):
    """It hears one second, at 16 kHz, and has no tokenizer."""
    config = transformers.WhisperConfig(
        vocab_size=tiny.VOCABULARY,
        num_mel_bins=20,
        max_source_positions=50,
        max_target_positions=96,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **_HALVES,
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1)
    return _save(folder, config, transformers.AutoModelForSpeechSeq2Seq, extractor)


def picture(seed, width=48, height=36):
    """Smooth blots of colour, which survive scaling and JPEG."""
    blots = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(blots).resize((width, height))


def saved(image, format="PNG", **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def with_images(text, *images):
    return {"prompt": text, "multi_modal_data": {"image": images}}


def asking(text, *urls):
    """A conversation, as OpenAI's API takes it."""
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]


def speech(text, voice="en-us"):
    """Samples and their rate."""
    import soundfile

    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    file = subprocess.run(command, check=True, capture_output=True).stdout
    return soundfile.read(io.BytesIO(file), dtype="float32")


def recording(samples, rate, format="WAV", subtype=None):
    import soundfile

    best = {"compression_level": 0} if format == "MP3" else {}
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **best)
    return file.getvalue()


def in_container(samples, rate, format, codec, **options):
    """Of `[channels, samples]`, as FFmpeg writes it. `options` are the muxer's."""
    import av

    layout = ["mono", "stereo"][len(samples) - 1]
    frame = av.AudioFrame.from_ndarray(samples.astype(np.float32), "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file := io.BytesIO(), "w", format, options) as container:
        track = container.add_stream(codec, rate, layout=layout)
        track.bit_rate = 128_000
        container.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()


def _language_model(tokenizer):
    return {
        "text_config": tiny.LLAMA | {"model_type": "llama", "vocab_size": len(tokenizer)},
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
    }


def _save(folder, config, auto, processor):
    processor.save_pretrained(folder)
    return tiny.save_model(folder, config, auto), processor
