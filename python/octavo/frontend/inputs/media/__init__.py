"""Getting and decoding images and audio. Nothing here knows a model."""
