package main

import (
	"github.com/spf13/cobra"

	"github.com/lucid/lucid/internal/hub"
	"github.com/lucid/lucid/internal/load"
)

func (a *app) pullCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "pull owner/repo[:quant]",
		Short: "Download a model from Hugging Face",
		Long: `Download a model from Hugging Face and print its path. An interrupted download resumes.

The cache is that of Python's huggingface_hub, and HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE
mean the same as there.`,
		Example: `  lucid pull HuggingFaceTB/SmolLM2-135M-Instruct
  lucid pull unsloth/GLM-5-GGUF:UD-Q4_K_XL`,
		Args: cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			if !hub.IsName(args[0]) {
				return usagef("%q is not of the form owner/repo[:quant]", args[0])
			}
			a.announce(command)
			path, err := load.Pull(command.Context(), args[0], load.Options{Log: a.log, Progress: a.stderr.bytesProgress})
			if err != nil {
				return err
			}
			a.stderr.endBars()
			a.stdout.printf("%s\n", path)
			return nil
		},
	}
}
