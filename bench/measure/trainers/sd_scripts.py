"""`train_network.py` of the sd-scripts checkout in $SD_SCRIPTS, on the CPU, with a tiny random model.

sd-scripts fixes its U-Net's widths in constants, which are made smaller here. Nothing else of it is changed.
"""

import json
import os
import runpy
import string
import sys
from pathlib import Path

import diffusers
import transformers

root, work = map(Path, sys.argv[1:3])
sys.path.insert(0, os.environ["SD_SCRIPTS"])

from library import original_unet  # noqa: E402

WIDTHS = (32, 32, 32, 32)
original_unet.BLOCK_OUT_CHANNELS = WIDTHS
original_unet.TIMESTEP_INPUT_DIM, original_unet.TIME_EMBED_DIM = WIDTHS[0], 4 * WIDTHS[0]

words = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
words += ["<|startoftext|>", "<|endoftext|>"]
(work / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
(work / "merges.txt").write_text("#version: 0.2\n")
tokenizer = transformers.CLIPTokenizer(work / "vocab.json", work / "merges.txt", model_max_length=77)
tokenizer.save_pretrained(work / "openai_clip-vit-large-patch14")
text = transformers.CLIPTextConfig(len(words), 32, 32, num_hidden_layers=2, num_attention_heads=2)
down, up = ("DownEncoderBlock2D",) * 4, ("UpDecoderBlock2D",) * 4
diffusers.StableDiffusionPipeline(
    diffusers.AutoencoderKL(down_block_types=down, up_block_types=up, block_out_channels=WIDTHS),
    transformers.CLIPTextModel(text),
    tokenizer,
    diffusers.UNet2DConditionModel(8, block_out_channels=WIDTHS, cross_attention_dim=32),
    diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
    safety_checker=None,
    feature_extractor=None,
    requires_safety_checker=False,
).save_pretrained(work / "model")

flags = f"""--pretrained_model_name_or_path={work}/model --tokenizer_cache_dir={work} --output_dir={work}
    --train_data_dir={root} --caption_extension=.txt --resolution=64 --enable_bucket --min_bucket_reso=64
    --network_module=networks.lora --train_batch_size=2 --max_train_epochs=2 --max_data_loader_n_workers=2"""
sys.argv = ["train_network.py", *flags.split(), *sys.argv[3:]]
runpy.run_path(f"{sys.path[0]}/train_network.py", run_name="__main__")
