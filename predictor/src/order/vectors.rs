//! Orders recorded from the real libraries, reproduced from each job's parameters and by `successors`.

use std::collections::{HashMap, VecDeque};

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::classic::{Classic, Library};
use super::mt::Mt;
use super::torch::{Origin, Torch, ULTRALYTICS_BASE};
use super::{Order, Shards, Shuffle, Subset};

/// Its order depends on weights that no open reveals.
const UNSUPPORTED: &str = "weighted_sampler";

struct Vector(Value);

impl Vector {
    fn family(&self) -> &str {
        self.0["family"].as_str().unwrap()
    }

    fn n(&self) -> u32 {
        self.0["n"].as_u64().unwrap() as u32
    }

    fn get(&self, name: &str) -> Option<u64> {
        let value = &self.0["parameters"][name];
        value.as_u64().or_else(|| value.as_bool().map(u64::from)).or_else(|| value.as_str()?.parse().ok())
    }

    /// The job's first epoch.
    fn first_order(&self) -> Order {
        let names = ["seed", "manual_seed", "seed_everything", "random_state"];
        let seed = names.iter().find_map(|name| self.get(name)).unwrap_or(67_280_421_310_721);
        let ranks = self.get("world").unwrap_or(1);
        let torch = |seed: u64, skip| Shuffle::Torch(Torch::chosen(seed as u32, skip));
        let classic = |library| Shuffle::Classic(Classic::first(library, seed));
        let global = |at| {
            let origin = Origin::Global { seed: seed as u32, at };
            Shuffle::Torch(Torch { origin, ..Torch::chosen(Mt::at(seed as u32, at).next_u32(), 0) })
        };
        let mut subset = None;
        let shuffle = match self.family() {
            "dataloader.global" => global(3),
            "accelerate.prepare" | "lightning" if ranks == 1 => global(3),
            "accelerate.prepare" => global(1),
            "dataloader.generator" if self.0["parameters"]["after"].is_string() => {
                torch(seed, u64::from(self.n()) + 3)
            }
            "dataloader.generator" | "subset_random_sampler" => torch(seed, 2),
            "ultralytics" | "ultralytics.opens" if ranks == 1 => torch(u64::from(ULTRALYTICS_BASE) + seed, 2),
            "random_sampler.replacement" => {
                Shuffle::Torch(Torch { replacement: true, ..Torch::chosen(seed as u32, 0) })
            }
            "random_split+dataloader" => {
                let len = self.get("train_length").unwrap() as u32;
                subset = Some(Subset { start: 0, shuffle: torch(self.get("split_seed").unwrap(), 0), len });
                global(3)
            }
            "datasets.shuffle+randperm" => {
                subset = Some(Subset { start: 0, shuffle: classic(Library::DefaultRng), len: self.n() });
                torch(self.get("sampler_seed").unwrap(), 0)
            }
            "python.shuffle" => classic(Library::Python),
            "numpy.RandomState" | "pandas.sample" => classic(Library::RandomState),
            "numpy.default_rng" | "datasets.shuffle" => classic(Library::DefaultRng),
            "webdataset.shards" => Shuffle::Shards(Shards { seed, workers: 1, buffer: 100 }),
            _ => torch(seed, 0),
        };
        Order::new(shuffle, subset)
    }

    /// What this vector's rank opens. `held` is Ultralytics' buffer of decoded images.
    fn opens(&self, order: &Order, held: &mut VecDeque<u32>) -> Vec<u32> {
        let all = order.indices(self.n());
        if let Some(room) = self.get("fifo") {
            let is_opened = |index: &u32| {
                let opened = !held.contains(index);
                held.extend(opened.then_some(index));
                held.drain(..held.len().saturating_sub(room as usize));
                opened
            };
            return all.into_iter().filter(is_opened).collect();
        }
        let by_batch = matches!(self.family(), "accelerate.prepare" | "transformers.Trainer");
        let run = if by_batch { self.get("batch_size").unwrap() } else { 1 };
        let (ranks, rank) = (self.get("world").unwrap_or(1), self.get("rank").unwrap_or(0));
        let dealt = (0..).zip(all.iter().cycle()).filter(|(position, _)| position / run % ranks == rank);
        dealt.map(|(_, &index)| index).take(self.0["length"].as_u64().unwrap() as usize).collect()
    }

    fn is(&self, opens: &[u32]) -> bool {
        let text = opens.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        self.0["sha256"] == Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect::<String>()
    }
}

#[test]
fn every_recorded_epoch_is_reproduced_and_foreseen() {
    let file: Value = serde_json::from_str(include_str!("../../tests/data/vectors.json")).unwrap();
    let vectors = file["vectors"].as_array().unwrap().iter().cloned().map(Vector);
    let mut jobs: HashMap<String, (Order, VecDeque<u32>)> = HashMap::new();
    let mut checked = 0;
    for vector in vectors.filter(|vector| vector.family() != UNSUPPORTED) {
        let mut parameters = vector.0["parameters"].clone();
        if parameters["after"] == "reset" {
            parameters.as_object_mut().unwrap().remove("after");
        }
        let job = format!("{} {parameters} {}", vector.family(), vector.n());
        let next = |order: &Order| order.successors(vector.n());
        let (candidates, held) = match (vector.0["epoch"].as_u64().unwrap(), jobs.remove(&job)) {
            (0, _) => (vec![vector.first_order()], VecDeque::new()),
            (_, Some((last, held))) => (next(&last), held),
            (epoch, None) => {
                let last = (1..epoch).fold(vector.first_order(), |order, _| next(&order).remove(0));
                (next(&last), VecDeque::new())
            }
        };
        let found = candidates.into_iter().find_map(|order| {
            let mut held = held.clone();
            vector.is(&vector.opens(&order, &mut held)).then_some((order, held))
        });
        jobs.insert(job.clone(), found.unwrap_or_else(|| panic!("{job}, epoch {}", vector.0["epoch"])));
        checked += 1;
    }
    assert_eq!(checked, 139);
}

#[test]
fn the_rule_that_led_to_an_epoch_is_tried_first_for_the_next() {
    let persistent = Order::torch(42, 2).successors(1003).remove(1);
    assert_eq!(persistent.successors(1003)[0].indices(1003), Order::torch(42, 4010).indices(1003));
    let third = (0..2).fold(Order::torch(5, 0), |order, _| order.successors(1003).remove(0));
    assert_eq!(third.indices(1003), Order::torch(7, 0).indices(1003));
    assert_eq!(third.describe(), "torch shuffle, seed 5 + epoch");
}

#[test]
fn a_stored_order_keeps_its_meaning() {
    let stored = [0, 43, 0, 0, 0, 0, 1, 1, 1];
    let order = Order::torch(42, 0).successors(10).remove(0);
    assert_eq!(postcard::from_bytes::<Order>(&stored).unwrap(), order);
}
