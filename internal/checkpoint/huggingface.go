package checkpoint

import (
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lucid/lucid/internal/quant"
	"github.com/lucid/lucid/internal/safetensors"
)

// The files of a Hugging Face model.
const (
	configName           = "config.json"
	generationConfigName = "generation_config.json"
	safetensorsSuffix    = ".safetensors"
	weightsName          = "model" + safetensorsSuffix
	indexName            = weightsName + ".index.json"
)

// loadHuggingFace opens a folder as transformers saves it. chosen is the file that the user named, if any.
func (c *Checkpoint) loadHuggingFace(dir folder, chosen string) error {
	c.Name, c.Format, c.Files, c.HalfSplitRope = folderName(dir), "safetensors", dir.files, true
	c.settingsFile = dir.path(configName)
	if !dir.has(configName) {
		return fmt.Errorf("%s is missing, and safetensors alone do not describe a model; download it beside the weights", c.settingsFile)
	}
	tied, err := c.loadConfigs(dir)
	if err != nil {
		return err
	}
	shards, index, err := c.findShards(dir, chosen)
	if err != nil {
		return err
	}
	if err := dir.requireAll(shards); err != nil {
		return err
	}
	for _, shard := range shards {
		if err := c.loadShard(dir, shard); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(index)) {
		if !c.HasTensor(ggufName(name)) {
			return fmt.Errorf("%s: it lacks tensor %q, which %s puts there; download all files from one revision of the model",
				dir.path(index[name]), name, indexName)
		}
	}
	return c.settleHead(tied)
}

// folderName sees through Hugging Face's cache, where a model's folder is models--OWNER--NAME/snapshots/COMMIT.
func folderName(dir folder) string {
	path, err := filepath.Abs(dir.disk)
	if dir.disk == "" || err != nil {
		return "model"
	}
	parent := filepath.Dir(path)
	if words := strings.SplitN(filepath.Base(filepath.Dir(parent)), "--", 3); filepath.Base(parent) == "snapshots" && words[0] == "models" {
		return words[len(words)-1]
	}
	return filepath.Base(path)
}

// findShards returns the files that hold the weights, and the index if they came from one.
func (c *Checkpoint) findShards(dir folder, chosen string) (shards []string, index map[string]string, err error) {
	namedWeights := strings.HasSuffix(chosen, safetensorsSuffix)
	if chosen == weightsName || !namedWeights && chosen != indexName && dir.has(weightsName) {
		return []string{weightsName}, nil, nil
	}
	if dir.has(indexName) {
		data, err := c.load(dir, indexName)
		if err != nil {
			return nil, nil, err
		}
		if index, err = safetensors.ParseIndex(data); err != nil {
			return nil, nil, fmt.Errorf("%s: %w", dir.path(indexName), err)
		}
		if shards = slices.Compact(slices.Sorted(maps.Values(index))); !namedWeights || slices.Contains(shards, chosen) {
			return shards, index, nil
		}
	}
	if shards = []string{chosen}; !namedWeights {
		if shards, err = fs.Glob(dir.files, "[^.]*"+safetensorsSuffix); err != nil {
			return nil, nil, err
		}
	}
	if len(shards) != 1 || strings.Contains(shards[0], "-of-") {
		return nil, nil, fmt.Errorf("%s has neither %s nor %s, which lists a model's parts; finish the download", dir.path("."), weightsName, indexName)
	}
	return shards, nil, nil
}

func (c *Checkpoint) loadShard(dir folder, name string) error {
	path := dir.path(name)
	data, err := c.load(dir, name)
	if err != nil {
		return err
	}
	tensors, err := safetensors.Parse(data)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	c.Parts = append(c.Parts, Part{Path: path, Size: int64(len(data)), Tensors: len(tensors)})
	for _, tensor := range tensors {
		kind, ok := dtypes[tensor.DType]
		if !ok {
			return fmt.Errorf("%s: tensor %s has dtype %s, which is not supported; use the model in BF16, F16 or F32, or a GGUF of it",
				path, tensor.Name, tensor.DType)
		}
		slices.Reverse(tensor.Shape)
		end := tensor.Offset + tensor.Size
		added := &Tensor{Name: ggufName(tensor.Name), Type: kind, Shape: tensor.Shape, Data: data[tensor.Offset:end:end], File: path}
		if err := c.add(added, tensor.Name); err != nil {
			return err
		}
		if strings.HasSuffix(tensor.Name, "rotary_emb.inv_freq") {
			c.byName[added.Name].Reason = "RoPE's frequencies are computed from rope_theta, as transformers does"
		}
	}
	return nil
}

var dtypes = map[string]quant.Type{"F32": quant.F32, "F16": quant.F16, "BF16": quant.BF16}

// settleHead follows GGUF, where a model without output.weight multiplies by its embedding table instead.
func (c *Checkpoint) settleHead(tied bool) error {
	const embedding, head = "token_embd.weight", "output.weight"
	switch {
	case !tied && !c.HasTensor(head):
		return fmt.Errorf("%s: tie_word_embeddings is not true, but the weights have no lm_head.weight; "+
			"download the model again, or set that field if the head is meant to be tied", c.settingsFile)
	case tied && c.HasTensor(head) && !c.HasTensor(embedding): // Of two tied tensors, either may be the one saved.
		c.byName[embedding] = c.byName[head]
		c.byName[embedding].Name = embedding
		delete(c.byName, head)
	}
	return nil
}

// ggufName translates a tensor's name. One that GGUF has no name for stays as it is, and so is never taken.
func ggufName(name string) string {
	dot := strings.LastIndex(name, ".")
	if dot < 0 {
		return name
	}
	module, suffix := name[:dot], name[dot:]
	if renamed, ok := outerModules[module]; ok {
		return renamed + suffix
	}
	rest, inLayer := strings.CutPrefix(module, "model.layers.")
	layer, module, _ := strings.Cut(rest, ".")
	if renamed, ok := layerModules[module]; ok && inLayer {
		return "blk." + layer + "." + renamed + suffix
	}
	return name
}

var outerModules = map[string]string{"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}

var layerModules = map[string]string{
	"input_layernorm":          "attn_norm",
	"self_attn.q_proj":         "attn_q",
	"self_attn.k_proj":         "attn_k",
	"self_attn.v_proj":         "attn_v",
	"self_attn.o_proj":         "attn_output",
	"post_attention_layernorm": "ffn_norm",
	"mlp.gate_proj":            "ffn_gate",
	"mlp.up_proj":              "ffn_up",
	"mlp.down_proj":            "ffn_down",
}
