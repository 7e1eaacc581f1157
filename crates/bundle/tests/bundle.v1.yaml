models:
  cell:
    inputs:
      - {name: x, dtype: float32, shape: [1, 4], type: tensor}
      - {name: h_in, dtype: float16, shape: [], type: tensor}
    outputs:
      - {name: h_out, dtype: float16, shape: [], type: tensor}
    parameters: {model_path: cell.onnx, md5sum: "00", sha256sum: "11", backend: onnx}
pipeline:
  data_flow: {}
  feedback_flow: {cell/h_out: [cell/h_in]}
  inputs: {cell: [x]}
  outputs: {cell: [h_out]}
  initial_values: state.safetensors
system information: {leapp config version: "1.3"}
graphlathe:
  version: 1
  sha256: {cell.onnx.data: "22", state.safetensors: "33"}
