"""PyTorch expressions by family, one to a line, over the tensors that `inputs` makes."""

# ruff: noqa: E501

import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed

NAMES = {
    "torch": torch,
    "F": torch.nn.functional,
    "fft": torch.fft,
    "aten": torch.ops.aten,
    "Q": torch.ops.quantized_decomposed,
    "attend": torch.nn.functional.scaled_dot_product_attention,
    "fake": torch.fake_quantize_per_tensor_affine,
    "u8": torch.uint8,
    "i8": torch.int8,
    "order": torch.tensor([2, 0, 3, 1]),
    "w": torch.linspace(0, 200, 144).sin().reshape(6, 4, 3, 2),
}


def inputs(n: int, h: int, w: int) -> dict[str, torch.Tensor]:
    """`n`, `h` and `w` are the sizes that a dynamic export leaves open."""
    torch.manual_seed(n)
    return {
        "x": torch.randn(n, 4, h, w) * 2,
        "a": torch.randn(n, 6) * 3,
        "b": torch.rand(n, 6) + 0.5,
        "i": torch.randint(-9, 10, (n, 6)),
        "k": torch.randint(0, 4, (n, 3)),
        "m": torch.arange(n * 6).reshape(n, 6) % 4 != 1,
    }


FAMILIES = {
    "arithmetic": """
        a + b, a - 2, 2 - a, a * i, torch.add(a, b, alpha=3), torch.rsub(a, b, alpha=2), a / b
        i / 2, i // 4, i // -4, i % 4, i % -4, i.fmod(4), i.div(-4, rounding_mode="trunc"), 7 / b
        a // b, a % -b, a.fmod(b), a.div(b, rounding_mode="trunc"), (a * 0 + 1) // 0.1
        (i + 2**60) // 3, (i - 2**60).fmod(7), i + 0.5, i.int() + i.sum(), i.int() * i, m + m, m * m
        m + 1, a.half() + a, a.half() * 2.5, a.half() * 1e-6 * 1e5, a.double() + a, i.to(u8) + i.to(i8)
        b**a, a**2, 2**a, i**2, b**-0.5, a.square(), a.maximum(b), i.minimum(k[:, :1]), m.maximum(~m)
        a.clamp(-1, 1), a.clamp(min=0), a.clamp_max(1), a.clamp(-b, b), i.clamp(-2.5, 3), a.clamp(2, 1)
        i.short().clamp(-3, 3), a.addcmul(a, b, value=2), a.addcdiv(a, b), a.lerp(b, 0.3), a.hypot(b)
        a.log().fmax(b), b.fmin(a.log()), b.copysign(i * -0.5)
        a.atan2(a.flip(1)), i.atan2(i.flip(1) // 5), a.logaddexp(b), torch.xlogy(i, b), a.abs(), -i
        a.sign(), b.reciprocal(), b.sqrt(), b.rsqrt(), a.exp(), a.exp2(), (a * 1e-7).expm1() * 1e7
        b.log(), b.log2(), b.log10(), (a * 1e-7).log1p() * 1e7, b.log1p(), a.erf(), a.erfc(), i.sin()
        a.cos(), b.tan(), b.sinh(), b.cosh(), (b / 2).asin(), (b / 2).acos(), a.atan(), a.asinh()
        (b + 1).acosh(), (b / 2).atanh(), i.sinc(), a.deg2rad(), a.floor(), a.ceil(), (i / 2).round()
        a.round(decimals=1), a.trunc(), a.frac(), i.floor(), (i / (i // 3)).nan_to_num(1.5), a.long()
        a > b, i >= 0.5, i == k[:, :1], i != 0, a <= 0, m < m.flip(1), a.half() > a.sum(), m == 1
        m & (a > 0), m | (a > 0), m ^ (a > 0), ~m, ~i, i << 2, i >> 1
        a.logical_and(i), m.logical_or(i), i.logical_xor(m), i.logical_not(), a.log().isnan(), i.isnan()
        (a / i).isinf(), (a / i).isfinite(), torch.isin(i, k[0]), torch.where(m, a, i), m.where(a > 0, ~m)
        torch.where(m, 1.5, 0), a.masked_fill(m, -torch.inf), i.short().masked_fill(m, 7), a.bool()
    """,
    "activations": """
        a.relu(), i.relu(), F.relu6(a * 3), F.hardtanh(a, -2, 1), F.leaky_relu(a, 0.2), F.elu(a, 0.5)
        F.prelu(x, b[0, :4]), F.prelu(a, b[0, :1]), F.selu(a), F.celu(a, 0.5), F.gelu(a), F.silu(a)
        F.gelu(a, approximate="tanh"), a.sigmoid(), a.tanh(), F.mish(a), F.hardsigmoid(a), F.glu(a)
        F.hardswish(a), F.softplus(a), F.softplus(a, 2, 1), F.logsigmoid(a), (b / 2).logit(0.3)
        F.threshold(a, 0.5, 7), F.hardshrink(a), F.softshrink(a, 1), F.softsign(a), F.tanhshrink(a)
        x.softmax(1), x.log_softmax(-2), a.sum().softmax(0), a.half().softmax(1, dtype=torch.float32)
        F.dropout(a, 0.5, training=False), aten.native_dropout(a, 0.5, False)
    """,
    "reductions": """
        x.sum(), x.sum((0, -1), keepdim=True), m.sum(1), i.int().sum(0), x.mean((2, 3)), a.mean()
        b.prod(1), b.prod(), x.amax((1, 2)), a.amin(), a.max(), a.max(1), a.min(0, keepdim=True)
        torch.max(a, b), a.aminmax(dim=1), x.logsumexp(2), a.argmax(), x.argmin(2), i.argmax(1)
        a.argmax(keepdim=True), m.any(), m.all(1), i.any((0, 1)), m.all(0, keepdim=True), m.amax(1)
        i.count_nonzero(1), x.var(), x.var((2, 3), correction=0), x.std(1, keepdim=True), a.var(1, False)
        torch.var_mean(a, 0), torch.std_mean(a, 1), a.norm(), a.norm(1, 1), a.norm(torch.inf, 0)
        torch.linalg.vector_norm(x, 3, (2, 3)), torch.linalg.norm(a, dim=1), F.normalize(a), a.sum().sum(0)
        a.cumsum(0), m.cumsum(1), a.topk(2), a.topk(2, 0, largest=False), a.sort(0), b.cumprod(1)
        i.sort(stable=True, descending=True), a.argsort(1), torch.bucketize(i, i[0].sort()[0], right=True)
        torch.searchsorted(a.sort()[0], b)
    """,
    "views": """
        x.view(-1, 4), x.reshape(x.shape[0], 2, -1), x.flatten(1), x.flatten(0, 2), a.sum().flatten()
        x.unflatten(1, (2, -1)), a.unsqueeze(-1), a[:, None, :1].squeeze(), a[:, :1].squeeze((0, 1))
        x.permute(0, 2, 3, 1), x.transpose(1, -1).contiguous(), a.t(), a.T, x.mT, x.movedim(1, -1)
        a[:, None].expand(2, -1, 3, -1), a[:1].expand_as(b), a.view_as(b), a.type_as(i), a[:, 3:3]
        x[1:, ::2, -3:, :-1], x[:, :, 1::3], x[-1], x[:, 2, :, -2], a.narrow(1, -3, 2), a[:, 4:100]
        a.split(4, 1), a.split([1, 5], -1), a.chunk(4, 1), a.tensor_split(4, 1), a.tensor_split([1, 4], 1)
        x.split([2, x.shape[2] - 2], 2), k.unbind(1), x.diagonal(1, 2, 3), x.diagonal(-2, 3, 2)
        a.trace(), a.diag(1), a[0].diag(-1), a.diag_embed(1, 2, 0), torch.atleast_2d(a[0]), aten.t_copy(a)
        x.as_strided((2, 2), (x.stride(1), 1)), a.unfold(1, 3, 2), a.as_strided((2, 3), (1, 2), 1), a.slice_scatter(b[:, :3], 1, 1, None, 2)
        a.slice_scatter(b[:, :2], 1, -3, -1), a.select_scatter(b[0], 0, -1), torch.stack([a, b], -1)
        torch.cat([a, i], 1), torch.cat([torch.tensor([]), x], 2), torch.hstack([a, b]), torch.vstack([a[0], b])
        a.repeat(2, 1, 2), a.tile(2), a.repeat_interleave(2, 0), a.repeat_interleave(3), x.flip(1, 3)
        x.roll((1, -2), (2, 3)), a.roll(8), x.tril(), x.triu(-1), m.tril(1), a.diff(prepend=b[:, :1])
        F.pad(x, (1, 2, -1, 3), value=2.5), F.pad(m, (1, 0)), F.pad(x, (1, 2, 3, 0), mode="reflect")
        F.pad(x, (2, -1, 1, 1), mode="replicate"), F.pad(x, (1, 2, 2, 1), mode="circular")
        F.pad(x, (3, -2, 0, 1), mode="circular"), F.pad(x, (6, -3, 0, 0), mode="reflect")
        torch.meshgrid(a[0], b[:, 0], indexing="xy"), torch.broadcast_tensors(a[:1], b[:, :1])
        x.new_zeros(x.shape[2], 2), torch.ones_like(i), torch.full((a.shape[0],), x.shape[3]), torch.eye(3, 4)
        torch.full_like(a, 2.5), torch.arange(x.shape[2]), torch.arange(9, 1, -3), torch.arange(0, 1, 0.15)
        torch.arange(0.5, x.shape[3], 2.5), F.one_hot(k, 5)
        a * x.shape[2] ** -0.5, a + (x.shape[2] - 20) // 3, a + x.shape[3] % 4, a * (x.shape[2] / x.shape[3])
        a + torch.sym_max(x.shape[2], x.shape[3]), a + torch.sym_int(x.shape[2] * 0.7), a / x.numel()
    """,
    "indexing": """
        F.embedding(k, a.T), F.embedding(k.int(), a.T), a.index_select(1, k[0]), a.gather(1, k), a.take(k)
        a.gather(1, k[:1]), x[:, k], x[:, k[0] - 4], x[:, k, k[:1]], x[:, :, k, k]
        x[:, k[0], :, k[1]], x[k % 2, :, k], a[m], x[:, m[0, :4]], a.masked_select(m), i.nonzero()
        torch.where(m), a.masked_scatter(m, b), a.index_put((m,), a.sum()), a.index_put((m,), b[m])
        a.index_put((k % 2, k), b[:, :3], accumulate=True), aten.index_put(x, [None, order[:2]], x[:, 1:3])
        aten.index_put(x, [None, order[:2], None, order[1:3]], x[0, 0, :, 0]), a.scatter(1, k, 2.0)
        a.scatter(1, b.argsort(1)[:, :2], b), a.scatter_add(1, k, b), a.scatter_reduce(1, k, b, "prod")
        a.scatter_reduce(1, k, b, "mean"), a.scatter_reduce(1, k, b, "mean", include_self=False)
        a.index_add(1, k[0], b[:, :3], alpha=2), a.index_copy(1, order, b[:, :4]), a.index_fill(1, k[0], 5)
        a.repeat_interleave(k[:, 0], 0), F.embedding_bag(k, a.T), a * i[0, 0].item()
        a.histc(5, -2, 3), k.flatten().bincount(minlength=6)
    """,
    "layers": """
        a @ b.T, x @ x.mT, a @ b[0], a[0] @ b[0], i @ i.T, F.linear(a, b, a[:, 0]), F.linear(x, x[0, 0])
        torch.addmm(a[:, 0], a, b.T), torch.addmm(a[:, 0], a, b.T, beta=2, alpha=0.5), a[0].outer(b[1])
        torch.baddbmm(x[0, :, :1, :1], x[0], x[1].mT, beta=0), torch.einsum("nchw, nk -> khc", x, a)
        F.cosine_similarity(a, b[:1]), torch.cdist(a, b), torch.cdist(a, b, 1), torch.linalg.cross(a[:, :3], b[:, 3:])
        F.conv2d(x, w[:, :4], w[:, 0, 0, 0], 2, 1), F.conv2d(x, w[:, :2], None, 1, (0, 2), 2, 2)
        F.conv2d(x[0], w[:, :4], padding="same")
        F.conv1d(x[:, :, 0], w[:, :4, 0], stride=2), F.conv3d(x[:, None], w[:, None, :2], padding="valid")
        F.conv_transpose2d(x, w[:4], None, 2, 1, 1), F.conv_transpose2d(x, w[:4], None, 3, groups=2, dilation=2)
        F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True), F.max_pool2d(x, 3, 2, 1, 2, return_indices=True)
        F.max_pool3d(x, 2), F.avg_pool2d(x, 3, 2, 1), F.avg_pool1d(x[0], 3)
        F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool3d(x, 2, divisor_override=3)
        F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool1d(x[0], 5)
        F.batch_norm(x, a[0, :4], b[0, :4], a[1, :4], b[1, :4]), F.batch_norm(a, a[0], b[0], eps=0.1)
        F.batch_norm(x, None, None, training=True), F.instance_norm(x, weight=a[0, :4]), F.layer_norm(x, x.shape[2:])
        F.layer_norm(a, (6,), b[0], b[1], 0.1), F.group_norm(x, 2, a[0, :4], b[0, :4]), F.group_norm(a, 2)
        F.rms_norm(a, (6,)), F.rms_norm(a, (6,), b[0], 0.1), torch._weight_norm(a, b[:, :1]), F.local_response_norm(x, 3)
        F.interpolate(x, scale_factor=2), F.interpolate(x, size=(13, 5)), F.interpolate(x, scale_factor=1.7)
        F.interpolate(x, size=(13, 5), mode="nearest-exact"), F.interpolate(x, size=(13, 1), mode="bilinear")
        F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x[0], scale_factor=0.7, mode="linear")
        F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True), F.interpolate(x, (12, 7), mode="bicubic")
        F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[0, :, :4, :6], 2), F.channel_shuffle(x, 2), F.unfold(x, (2, 3), 2, 1, 2)
        F.grid_sample(x, x[:, :2].movedim(1, -1) / 3, padding_mode="border", align_corners=False)
        torch.tensordot(x, x, ([1, 3], [1, 3])), F.pairwise_distance(a, b)
        attend(x, x, x, (x[0, 0, :, :1] + x[0, 1, :, 0] > 1) * torch.finfo().min), attend(x, x, x, (x[0, 0, :, :1] > 0) * torch.finfo().min)
        attend(x[:, :, :1], x, x, is_causal=True), attend(x, x, x, x[0, 0, :, :1].relu().log())
        attend(x, x, x), attend(x, x[:, :, :5], x[:, :, :5, :3], is_causal=True), attend(x[0], x[1], x[1], scale=0.3)
        attend(x, x[:, :2], x[:, 2:], enable_gqa=True), attend(x, x, x, x[:, :1, None, :, 0] > -1), attend(a, b, b)
        attend(x, x, x, x[0, 0, :, :1] > 0), attend(x, x, x, x[0, :, None, :, 0]), attend(x, x[:1], x[:1], is_causal=True)
    """,
    "in place": """
        (y := a * 1).relu_().add_(b).mul_(2).clamp_(max=3).sigmoid_() + y
        (y := a.half()).add_(b * 1000).sub_(b * 1000), (y := m.clone()).__iand__(a > 0)
        (y := a * 1, v := y.t(), y.mul_(2), v + 0)[-1], (y := a * 1, z := y + 1, y.zero_(), z)[-1]
        (y := a * 1, y[:, 1:3].mul_(2), y[-1].add_(1), y[:, ::2].neg_(), y)[-1]
        (y := x * 1, v := y[:, 1].mT, u := y.view(-1)[3:], v[..., 2].fill_(7), u * 1, y)[-2:]
        (y := a * 1, p := y.chunk(2, 1), p[1].copy_(b[:1, :3]), p[0].add_(p[1]), y)[-1]
        (y := x * 1, y.diagonal(0, 2, 3).zero_(), y.unbind(1)[2].exp_(), y.narrow(1, 1, 2).abs_(), y)[-1]
        (y := a * 1, y.reshape(-1).add_(1), y.t().reshape(-1).add_(2), y[:, :2].flatten().add_(4), y)[-1]
        (y := a * 1, y.t().contiguous().add_(1), y.float().add_(2), y.double().add_(4), y.to(copy=True).add_(8), y)[-1]
        (y := a * 1, y.detach().add_(1), F.dropout(y, training=False).add_(2), y.clone().add_(4), y)[-1]
        (y := a * 1, y.__setitem__(m, 0), y.__setitem__((slice(None), order), b[:, :4]), y)[-1]
        (y := a * 1, y.unsqueeze_(0), y.transpose_(0, 2), y.masked_fill_(y > 0, 1), y)[-1]
    """,
    "complex": """
        z := torch.complex(a, b), p := torch.polar(b, a), z * p, z * 2, b * z, z * 1j, z / p, z + 1, 2j - z, z.conj()
        z.abs(), z.angle(), z.exp(), z.real, z.imag, z @ p.T, torch.einsum("ij,kj->ik", z, p), z.sum(0), z[0].mean()
        z[1:, None, ::2].flatten(1), torch.cat([z, a], -1), z[:, k], torch.view_as_complex(a.view(-1, 3, 2)).T, a.cfloat()
        (y := torch.zeros_like(z), y[:, 1:3].copy_(p[:, :2]), y.imag[:, 2:].add_(1), y.mul_(z))[-1], torch.where(m, z, 2)
        fft.fft(a), fft.ifft(z, 9, norm="ortho"), fft.rfft(x, 6, 2), fft.irfft(z), fft.irfft(z, 7, norm="forward")
        fft.fft2(x), fft.irfft2(fft.rfft2(x), x.shape[2:]), fft.rfftn(a, norm="forward"), fft.fftshift(x, (1, 2))
        torch.stft(x[0].flatten(1), 16, 5, 12, torch.hann_window(12), normalized=True, return_complex=True)
        torch.hamming_window(5, periodic=False), fft.ifftshift(z)
    """,
    "quantization": """
        fake(a, 0.05, 3, 0, 255), fake(a, 0.05, -3, -128, 127), fake(a, 0.3, 0, -7, 7), fake(a, 0.3, 2, 0, 15)
        fake(a, b[0, 0], k[0, 0].int(), 0, 255)
        torch.fake_quantize_per_channel_affine(a, b[0] / 9, i[0].int(), 1, -127, 127)
        q := Q.quantize_per_tensor(a, 0.04, 9, 0, 127, u8), Q.dequantize_per_tensor(q, 0.04, 9, 0, 127, u8)
        q := Q.quantize_per_channel(a, b[0].double() / 50, i[0], 1, -128, 127, i8), Q.dequantize_per_channel(q, b[0].double(), None, 1, -128, 127, i8)
        q := Q.quantize_per_channel(a, b[0] / 500, i[0] * 0, 1, -(2**31), 2**31 - 1, torch.int32), Q.dequantize_per_tensor(q, 0.002, 0, -(2**31), 2**31 - 1, torch.int32)
        Q.dequantize_per_tensor(i.int(), 0.5, 3, -99, 99, torch.int32)
    """,
    # These need a later opset than 17, or PyTorch exports them only at fixed sizes.
    "fixed": """
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), torch.triu_indices(3, 4, 1), torch.tril_indices(4, 3)
        F.interpolate(x, scale_factor=1.05, mode="bilinear")
        F.interpolate(x, scale_factor=(1.05, 1.5), mode="bilinear"), F.interpolate(x, scale_factor=(1.05, 1.5), mode="bicubic")
        torch.linspace(-1, 1, 7), a.take_along_dim(k[:1], 1), F.max_pool1d(x[0], 2), i & 6, i | k[:, :1], i ^ 3
        F.embedding_bag(k.flatten(), a.T, torch.tensor([0, 2, 2]), mode="sum", padding_idx=1)
        fake(a, 2**-13, 0, -32768, 32767), fake(a, 2**-8, 0, -1000, 1000)
        Q.quantize_per_tensor(a, b[0, 0], i[0, 0], -999, 999, torch.int16)
        a.scatter_reduce(1, k, b, "amax", include_self=False), a.scatter_reduce(1, k, b, "amin"), F.pdist(a)
        F.embedding_bag(k, a.T, mode="max"), F.fold(F.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2)
        F.interpolate(x, (4, 5), mode="bilinear", antialias=True), F.interpolate(x, (4, 5), mode="bicubic", antialias=True)
        F.affine_grid(a.view(-1, 2, 3), (3, 1, 4, 5), align_corners=True), F.adaptive_avg_pool2d(x, (3, 5))
        F.adaptive_max_pool2d(x, (2, 4)), F.adaptive_max_pool2d(x, (3, 5)), F.adaptive_avg_pool3d(x, (2, 4, 3))
        x.contiguous(memory_format=torch.channels_last).as_strided((3, 4), (4, 1)), x.chunk(4, 2), x.unfold(2, 3, 2)
        F.interpolate(x[None], scale_factor=(1, 2, 1.5), mode="trilinear"), F.bilinear(a, b, x[0, :, :6, :6], b[0, :4])
        a[:, :3].diagonal_scatter(b[0, :3]), F.avg_pool2d(x, 2, 2, 1, True), F.max_pool2d(x, 2, 2, 1, ceil_mode=True)
    """,
}
