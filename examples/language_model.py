"""Which of two sets of prompts exercises more of a language model? python examples/language_model.py"""

import nncov

model = nncov.load_model("hf:distilbert/distilgpt2")
suites = {
    "alike": [f"The capital of {country} is" for country in ("France", "Peru", "Japan", "Kenya")],
    "varied": ["The capital of France is", "def area(radius):", "Dear Sir or Madam,", "3, 5, 7, 11,"],
}
for name, prompts in suites.items():
    # Coverage comes from the prompts, so the answers can be as short as possible.
    run = nncov.measure(
        model, prompts, criteria=["tknc", "nlc"], max_new_tokens=1, layers="*.mlp.c_proj", reduce="last"
    )
    print(f"{name}: tknc {run['tknc'].value:.2%}, nlc {run['nlc'].value:.3g}")
