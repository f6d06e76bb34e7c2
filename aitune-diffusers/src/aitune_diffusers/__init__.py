"""AITune's plugin for diffusers: reuse between denoising steps, under `quality=`."""
