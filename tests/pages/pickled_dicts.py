import pickle

with open("captions.pkl", "wb") as file:
    pickle.dump({f"image_{i}": f"the caption of image {i}" for i in range(100)}, file)
