"""Networks that are written out here, because `transformers` has no class for them or none with these shapes."""

import itertools

import torch
from torch import nn

WIDTH, HEADS, LAYERS, TOKENS, VOCABULARY = 768, 12, 12, 128, 30522


class Layer(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.norm_first = norm_first
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, eps=1e-12) for _ in range(2))

    def attend(self, x):
        batch, tokens, _ = x.shape
        parts = (f(x).view(batch, tokens, HEADS, -1).transpose(1, 2) for f in (self.query, self.key, self.value))
        return self.output(nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(x.shape))

    def forward(self, x):
        for step, norm in zip((self.attend, self.feed), self.norms, strict=True):
            x = x + step(norm(x)) if self.norm_first else norm(x + step(x))
        return x


class Bert(nn.Module):
    """BERT-base: token numbers to the last hidden state."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.layers = nn.Sequential(nn.LayerNorm(WIDTH, eps=1e-12), *(Layer(norm_first=False) for _ in range(LAYERS)))

    def forward(self, tokens):
        return self.layers(self.words(tokens) + self.positions[: tokens.shape[1]])


class Vit(nn.Module):
    """ViT-B/16: images to the logits of 1,000 classes."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, WIDTH, 16, stride=16), nn.Linear(WIDTH, 1000)
        self.first, self.positions = nn.Parameter(torch.randn(1, 1, WIDTH)), nn.Parameter(torch.randn(197, WIDTH))
        self.layers = nn.Sequential(*(Layer(norm_first=True) for _ in range(LAYERS)), nn.LayerNorm(WIDTH, eps=1e-12))

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.layers(x)[:, 0])


class DenseLayer(nn.Sequential):
    def __init__(self, channels, growth):
        super().__init__(*normalized(channels, 4 * growth, 1), *normalized(4 * growth, growth, 3))


def normalized(channels, filters, size):
    return nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, filters, size, padding=size // 2, bias=False)


class DenseBlock(nn.ModuleList):
    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


class DenseNet(nn.Sequential):
    """DenseNet-121: images to the logits of 1,000 classes."""

    def __init__(self, growth=32, channels=64):
        layers = [
            nn.Conv2d(3, channels, 7, 2, 3, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        ]
        for count in (6, 12, 24, 16):
            layers.append(DenseBlock(DenseLayer(channels + n * growth, growth) for n in range(count)))
            channels += count * growth
            if count != 16:
                layers += [*normalized(channels, channels // 2, 1), nn.AvgPool2d(2)]
                channels //= 2
        head = [nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
        super().__init__(*layers, *head)


class Residual(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        parts = ((nn.GroupNorm(8, n), nn.SiLU(), nn.Conv2d(n, filters, 3, padding=1)) for n in (channels, filters))
        self.body = nn.Sequential(*(layer for part in parts for layer in part))
        self.skip = nn.Conv2d(channels, filters, 1) if channels != filters else nn.Identity()

    def forward(self, x):
        return self.body(x) + self.skip(x)


class UNet(nn.Module):
    """The denoiser of a diffusion model, with GroupNorm, SiLU, ConvTranspose, and attention at the lowest level."""

    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.first, self.last = nn.Conv2d(3, widths[0], 3, padding=1), nn.Conv2d(widths[0], 3, 3, padding=1)
        self.encoders = nn.ModuleList(Residual(narrow, narrow) for narrow, _ in pairs)
        self.downs = nn.ModuleList(nn.Conv2d(narrow, wide, 3, 2, 1) for narrow, wide in pairs)
        self.middle, self.norm = Residual(widths[-1], widths[-1]), nn.GroupNorm(8, widths[-1])
        self.heads, self.joined = nn.Linear(widths[-1], 3 * widths[-1]), nn.Linear(widths[-1], widths[-1])
        self.ups = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 4, 2, 1) for narrow, wide in reversed(pairs))
        self.decoders = nn.ModuleList(Residual(2 * narrow, narrow) for narrow, _ in reversed(pairs))

    def attend(self, x):
        parts = self.heads(self.norm(x).flatten(2).transpose(1, 2)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(parts[0], parts[1], parts[2]).transpose(1, 2).flatten(2)
        return x + self.joined(mixed).transpose(1, 2).reshape(x.shape)

    def forward(self, images):
        x, skipped = self.first(images), []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skipped.append(encoder(x))
            x = down(skipped[-1])
        x = self.attend(self.middle(x))
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([up(x), skipped.pop()], 1))
        return self.last(x)


class Lstm(nn.Module):
    """Two bidirectional layers of 512."""

    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(256, 512, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(x)[0]
