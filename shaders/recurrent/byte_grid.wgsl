// Quantizes and dequantizes: the nearest of 256 levels that span `low`, `high` and zero.
fn f32_fake_quantize(a: f32, low: f32, high: f32) -> f32 {
    let scale = max((max(high, 0.0) - min(low, 0.0)) / 255.0, 1e-30);
    let zero = round(-min(low, 0.0) / scale);
    return clamp(round(a / scale), -zero, 255.0 - zero) * scale;
}
