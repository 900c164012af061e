"""Networks as people write them. Each name maps to a way to make one, and the shape of a row."""

import math

import torch
from torch import nn
from torch.autograd import Variable
from torch.nn import functional as F


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1 = nn.Conv1d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv1d(outputs, outputs, 3, padding="same")
        self.bn1, self.bn2 = nn.BatchNorm1d(outputs), nn.BatchNorm1d(outputs)
        self.relu, self.downsample = nn.ReLU(inplace=True), None
        if stride != 1 or inputs != outputs:
            self.downsample = nn.Sequential(nn.Conv1d(inputs, outputs, 1, stride))

    def forward(self, x):
        identity = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self, blocks=2):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 4, 5, padding=2), nn.MaxPool1d(3, 2, 1))
        rest = (BasicBlock(6, 6) for _ in range(blocks - 1))
        self.layers = nn.Sequential(BasicBlock(4, 6, 2), *rest)
        self.pool, self.fc = nn.AdaptiveAvgPool1d(1), nn.Linear(6, 3)

    def _features(self, x):
        return self.pool(self.layers(self.stem(x)))

    def forward(self, x):
        return F.log_softmax(self.fc(torch.flatten(self._features(x), 1)), dim=1)


class PreActivation(nn.Module):
    """Its ReLU writes over the skip connection, which its author may not have meant."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.relu = nn.Linear(5, 5), nn.Linear(5, 5), nn.ReLU(True)

    def forward(self, x):
        skip = x = self.first(x)
        return self.second(self.relu(x)) + skip


class VTCNN2(nn.Module):
    def __init__(self):
        super().__init__()
        self.pad, self.drop = nn.ZeroPad2d((2, 2, 0, 0)), nn.Dropout(0.5)
        self.conv1, self.conv2 = nn.Conv2d(1, 4, (1, 3)), nn.Conv2d(4, 3, (2, 3))
        self.fc = nn.Linear(3 * 12, 4)

    def forward(self, x):
        x = self.drop(F.relu(self.conv1(self.pad(x.view(-1, 1, 2, 8).float()))))
        x = F.dropout2d(F.selu(self.conv2(F.pad(x, [2, 2]))), 0.2, self.training)
        return self.fc(x.view(x.size(0), -1)).softmax(-1)


class CRNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.paths = nn.ModuleList(
            nn.Conv2d(2, 3, size, padding=(size[0] // 2, size[1] // 2)) for size in [(1, 3), (3, 1)]
        )
        self.merge, self.act = nn.Conv2d(6, 2, 1), nn.LeakyReLU(0.3, inplace=True)
        self.encode, self.decode, self.skip = nn.Linear(32, 5), nn.Linear(5, 32), nn.Identity()
        self.gain = nn.Parameter(torch.randn(1))

    def refine(self, x):
        joined = torch.cat([self.act(path(x)) for path in self.paths], dim=1)
        return self.act(self.gain * self.merge(joined) + self.skip(x))

    def forward(self, x):
        n, c, h, w = x.detach().size()
        code = self.encode(self.refine(x).view(n, -1))
        return torch.sigmoid(self.refine(self.decode(code).view(n, c, h, w)))


class SqueezeAndExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.spatial = nn.Conv2d(3, 3, 3, padding=1, groups=3), nn.Conv2d(2, 1, 1)
        self.fc = nn.Sequential(nn.Linear(3, 2), nn.ReLU6(), nn.Linear(2, 3), nn.Hardsigmoid())

    def forward(self, x):
        x = self.conv(x)
        b, c, _, _ = x.size()
        x = x * self.fc(F.adaptive_avg_pool2d(x, 1).squeeze()).view(b, c, 1, 1).expand_as(x)
        largest, _ = torch.max(x, dim=1, keepdim=True)
        summary = torch.cat((torch.mean(x, dim=1, keepdim=True), largest), 1)
        return (x * self.spatial(summary).sigmoid()).mean([2, 3])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect")
        self.up, self.norm = nn.ConvTranspose2d(4, 2, 2, stride=2), nn.GroupNorm(2, 4)
        self.out, self.act = nn.Conv2d(11, 1, 1), nn.PReLU(4)

    def forward(self, x):
        skip = self.act(self.norm(self.down(x[:, None])))
        low = F.max_pool2d(skip, 2)
        ups = self.up(low), F.interpolate(low, scale_factor=2), F.pixel_shuffle(low, 2)
        return x - self.out(torch.cat([skip, *ups], 1)).squeeze(1)


class Transmitter(nn.Module):
    """I and Q apart, with a power limit."""

    def __init__(self):
        super().__init__()
        self.real, self.imag = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
        self.register_buffer("scale", torch.rand(1, 3, 2) + 0.5)

    def forward(self, x):
        i, q = (x / self.scale).unbind(-1)
        y = torch.stack((self.real(i) - self.imag(q), self.real(q) + self.imag(i)), dim=-1)
        power = torch.sum(y[..., 0] ** 2 + y[:, :, 1].pow(2), 1)
        return math.sqrt(3) * y / torch.sqrt(power + 1e-8)[:, None, None]


class Inception(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv1d(2, 3, k, padding=k // 2) for k in (1, 3, 5))
        self.mix, self.auxiliary = nn.Parameter(torch.randn(3)), nn.Linear(3, 2)

    def forward(self, x):
        results = [branch(x) for branch in self.branches]
        total = torch.zeros_like(results[0])
        for weight, result in zip(F.softmax(self.mix, 0), results, strict=True):
            total += weight * result
        auxiliary = self.auxiliary(total.mean(-1))
        out = total + sum(results) * torch.stack(results).amax(0)
        return (out, auxiliary) if self.training else out.flatten(1)


class CLDNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv1d(2, 3, 3), nn.Linear(8, 2)
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, dropout=0.3)

    def forward(self, x):
        self.lstm.flatten_parameters()
        h0 = torch.zeros(4, x.size(0), 4).requires_grad_().to(x.device)
        c0 = Variable(torch.zeros(4, x.size(0), 4))
        out, _ = self.lstm(self.conv(x).permute(0, 2, 1), (h0.detach(), c0))
        return self.fc(out[:, -1, :])


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.LSTM(3, 4, proj_size=2), nn.LSTM(2, 4, proj_size=2)
        self.gru, self.fc = nn.GRU(2, 3, bidirectional=True), nn.Linear(6, 2)
        self.start = nn.Parameter(torch.randn(2, 1, 3))

    def forward(self, x):
        steps, state = self.encoder(x.transpose(0, 1))
        steps, _ = self.decoder(steps.tanh(), state)
        _, h = self.gru(steps, self.start.repeat(1, len(x), 1))
        return self.fc(torch.cat((h[-2], h[-1]), dim=1))


class LastStep(nn.Module):
    def forward(self, result):
        return result[0][:, -1]


class TimeDistributed(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU())

    def forward(self, x):
        y = self.each(x.contiguous().view(-1, x.size(-1)))
        return (y + y.relu() * 2).view(x.size(0), -1, y.size(-1))


class Transformer(nn.Module):
    def __init__(self, batch_first, is_masked):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=batch_first, norm_first=is_masked)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not is_masked)
        self.embed, self.place = nn.Linear(3, 4), nn.Embedding(9, 4)
        self.token = nn.Parameter(torch.randn(1, 1, 4))
        self.batch_first, self.is_masked = batch_first, is_masked

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.embed(x)], dim=1)
        steps = x.size(1)
        x = x + self.place(torch.arange(steps, device=x.device))
        mask = nn.Transformer.generate_square_subsequent_mask(steps) if self.is_masked else None
        if self.batch_first:
            return self.encoder(x, mask)[:, 0]
        return self.encoder(x.permute(1, 0, 2), mask).mean(dim=0)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, kdim=2, vdim=2, batch_first=True)
        self.register_buffer("hidden", torch.eye(3, dtype=torch.bool))

    def forward(self, x):
        out, _weights = self.attention(x, x[..., :2], x[..., 2:], attn_mask=self.hidden)
        return out


class AttentionByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)
        self.register_buffer("mask", torch.ones(3, 3).tril().view(1, 1, 3, 3))

    def forward(self, x):
        b, n, c = x.shape
        q, k, v = self.qkv(x).reshape(b, n, 3, 2, c // 2).permute(2, 0, 3, 1, 4)
        scores = (q @ k.transpose(-2, -1)) * (c // 2) ** -0.5
        mixed = scores.masked_fill(self.mask == 0, -1e9).softmax(dim=-1) @ v
        fused = F.scaled_dot_product_attention(q, k, v, self.mask.bool(), scale=0.3)
        return (mixed - 2 * fused).transpose(1, 2).reshape(b, n, c)


STRANGERS = {
    "resnet": (ResNet, (2, 12)),
    "pre-activation": (PreActivation, (5,)),
    "vt-cnn2": (VTCNN2, (2, 8)),
    "crnet": (CRNet, (2, 4, 4)),
    "squeeze and excite": (SqueezeAndExcite, (3, 3, 3)),
    "u-net": (UNet, (4, 4)),
    "transmitter": (Transmitter, (3, 2)),
    "inception": (Inception, (2, 3)),
    "cldnn": (CLDNN, (2, 6)),
    "time first": (TimeFirst, (3, 3)),
    "sequential lstm": (
        lambda: nn.Sequential(nn.LSTM(3, 2, batch_first=True), LastStep(), nn.Linear(2, 2)),
        (3, 3),
    ),
    "time distributed": (TimeDistributed, (3, 3)),
    "transformer": (lambda: Transformer(batch_first=True, is_masked=False), (2, 3)),
    "causal transformer": (lambda: Transformer(batch_first=False, is_masked=True), (2, 3)),
    "cross attention": (CrossAttention, (3, 4)),
    "attention by hand": (AttentionByHand, (3, 4)),
}
