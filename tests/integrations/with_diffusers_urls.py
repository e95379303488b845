"""diffusers with URLs. The oracle is the library's own load of the local folder."""

import diffusers
import torch
from integrations.with_diffusers import small_unet
from support.files import assert_same
from support.libraries import Meter, gpu_for_device_maps, weight_bytes
from support.served_folders import assert_sent_once, bucket, web_folder

import tensorlift


def small_pipeline():
    return diffusers.DDPMPipeline(small_unet(), diffusers.DDPMScheduler(num_train_timesteps=7))


def models_stream_to_their_device(folder):
    for size in ("2MB", "1GB"):
        small_unet().save_pretrained(local := folder / size / "unet", max_shard_size=size)
        with bucket(local.parent) as s3, tensorlift.enable():
            url, load = f"{s3.url}/{size}", diffusers.UNet2DModel.from_pretrained
            cases = [{"disable_mmap": True}, {"device_map": "cpu", "torch_dtype": torch.bfloat16}]
            for options in cases:
                model = load(url, subfolder="unet", **options)
                assert_same(model.state_dict(), load(local, **options).state_dict())
                assert_sent_once(s3.proxy, local)
            assert model.config._name_or_path == url
            with gpu_for_device_maps() as gpu, Meter() as meter:
                model = diffusers.AutoModel.from_pretrained(f"{url}/unet", device_map={"": gpu})
            assert_same(model.state_dict(), small_unet().state_dict())
            assert_sent_once(s3.proxy, local)
            assert meter.bytes == weight_bytes(model)


def pipelines_from_a_web_folder(folder):
    small_pipeline().save_pretrained(folder)
    small_pipeline().to(torch.float16).save_pretrained(folder, variant="fp16", max_shard_size="1MB")
    with web_folder(folder) as web, tensorlift.enable():
        load = diffusers.DiffusionPipeline.from_pretrained
        pipeline = load(web.url, variant="fp16")
        assert_same(pipeline.unet.state_dict(), load(folder, variant="fp16").unet.state_dict())
        assert_sent_once(web.proxy, folder, "*fp16*.safetensors", most=1.06)
        assert (pipeline.name_or_path, len(pipeline.scheduler)) == (web.url, 7)
        assert pipeline.unet.config._name_or_path == f"{web.url}/unet"
        assert len(diffusers.DDIMScheduler.from_pretrained(web.url, subfolder="scheduler")) == 7


def pipelines_to_a_bucket_and_back(folder):
    with bucket() as s3:
        with tensorlift.enable():
            for _ in range(2):  # The second one's shards get other names.
                small_pipeline().save_pretrained(
                    url := f"{s3.url}/saved", variant="ema", max_shard_size="2MB"
                )
            uploads = [it.path for it in s3.proxy.requests if it.method == "PUT"]
            assert uploads[-1].endswith("/saved/model_index.json")
            pipelines = [diffusers.DDPMPipeline.from_pretrained(url, variant="ema")]
        copy = s3.download("saved", folder)
    pipelines.append(diffusers.DiffusionPipeline.from_pretrained(copy, variant="ema"))
    for pipeline in pipelines:
        assert_same(pipeline.unet.state_dict(), small_unet().state_dict())


SCENARIOS = [
    models_stream_to_their_device,
    pipelines_from_a_web_folder,
    pipelines_to_a_bucket_and_back,
]
