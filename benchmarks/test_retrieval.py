from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader

from mid_fast import Encoder
from mid_fast.data.layouts import open_dataset
from mid_fast.data.synthetic import write_synthetic
from mid_fast.evaluation.protocols import protocol_for
from mid_fast.evaluation.rerank import reranked_scores
from mid_fast.evaluation.scores import score
from mid_fast.model.network import Network
from mid_fast.settings.config import Config
from mid_fast.settings.modality import PIXEL_MEAN, PIXEL_STD
from support.dense_rerank import dense_distances
from support.trees import write_sysu
from support.workload import untrained_model


def clustered(ids, width):
    """Features that score about as a trained model's do."""
    return F.normalize(torch.randn(int(ids.max()) + 1, width)[ids] + 4 * torch.randn(len(ids), width))


@pytest.fixture(scope="module")
def sysu(tmp_path_factory):
    """SYSU-MM01's test set in its sizes: 96 people, 3,803 infrared images, and 6,775 visible in 301 folders."""
    folders = {
        "visible": [(c, p) for c, people in ((1, 56), (2, 56), (4, 94), (5, 95)) for p in range(1, people + 1)],
        "infrared": [(c, p) for c in (3, 6) for p in range(1, 97)],
    }
    counts = {}
    for keys, total in zip(folders.values(), (6775, 3803), strict=True):
        counts |= {key: len(part) for key, part in zip(keys, np.array_split(np.arange(total), len(keys)), strict=True)}
    dataset = open_dataset(write_sysu(tmp_path_factory.mktemp("sysu"), counts, test=range(1, 97), images=False))
    return dataset, dataset.test()


@pytest.mark.parametrize("contender", ["mid_fast", "one float32 product"])
def test_sysu_scores(contender, sysu, measure):
    protocol = protocol_for(*sysu)
    features = clustered(torch.from_numpy(protocol.identities()), 2048)
    function = (
        (lambda: score(protocol_for(*sysu), features))
        if contender == "mid_fast"
        else lambda: features[:3803] @ features[3803:].T
    )
    measure("SYSU-MM01, six settings × ten trials", contender, function, 3)


@pytest.mark.parametrize("contender", ["mid_fast", "dense, skipping zeros", "dense"])
def test_rerank(contender, measure):
    queries, gallery = clustered(torch.arange(3803 + 3010) % 96, 1792).split([3803, 3010])
    function = partial(dense_distances, queries.numpy(), gallery.numpy(), skip_zeros="zeros" in contender)
    if contender == "mid_fast":
        function = partial(reranked_scores, queries, gallery)
    once = {"rounds": 1, "memory": False, "warm": False} if contender == "dense" else {"rounds": 3}
    measure("re-ranking 3803×3010", contender, function, **once)


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    write_synthetic(root := tmp_path_factory.mktemp("crops") / "figures", train=0, test=64)
    return sorted(root.glob("test/*/visible/*.jpg"))


class Crops(torch.utils.data.Dataset):
    def __init__(self, paths, size):
        self.paths, self.size = paths, size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB").resize(self.size[::-1], Image.Resampling.BILINEAR)
        return (torch.from_numpy(np.array(image)) / 255 - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)


MODELS = {
    "64 files, ResNet-50 at 288×144": (Config(), 64),
    "256 files, ResNet-18 at 96×48": (Config(backbone="resnet18", height=96, width=48), 256),
}


@pytest.mark.parametrize("contender", ["mid_fast", "network behind a DataLoader"])
@pytest.mark.parametrize("case", MODELS)
def test_encoder(case, contender, device, crops, measure):
    config, count = MODELS[case]
    encoder, network = Encoder(untrained_model(config), str(device)), Network(config, 2).eval().to(device)

    @torch.inference_mode()
    def baseline():
        loader = DataLoader(Crops(crops[:count], config.size), 32, num_workers=2)
        return torch.cat([network(batch.to(device).permute(0, 3, 1, 2), slice(0, 1)).cpu() for batch in loader])

    function = (lambda: encoder.encode(crops[:count], "visible")) if contender == "mid_fast" else baseline
    measure(f"encoding {case} ({device})", contender, function, 3, device, memory=False, graph=False)
